"""An environment in which vLLM runs from a checkout that the user edits."""
