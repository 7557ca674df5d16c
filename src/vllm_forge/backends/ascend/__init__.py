"""The Ascend backend: vLLM built for no device, and the vllm-ascend plugin for one chip."""
