"""Build vLLM from source into tagged, tested wheels."""
