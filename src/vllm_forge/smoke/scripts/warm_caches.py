"""Fill the caches that a starting server will soon look into."""

import os
from contextlib import suppress

import torch
from forge_report import arguments


def inspect(model: str) -> None:
    """The server would start another Python for what vLLM notes here of the model's class."""
    from vllm.config import ModelConfig
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    registry._run_in_subprocess = lambda work: work()
    ModelConfig(model)


if __name__ == "__main__":
    if model := arguments()["model"]:
        with suppress(Exception):
            inspect(model)
    torch.compile(torch.sin)(torch.ones(64))  # torch precompiles its C++ headers for this
    os._exit(0)
