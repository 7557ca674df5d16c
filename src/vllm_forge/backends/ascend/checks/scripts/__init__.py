"""Scripts for the tested environment, which holds torch and vLLM but not this toolkit."""
