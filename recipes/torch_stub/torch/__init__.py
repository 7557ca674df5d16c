"""Answers what upstream's setup.py and CMake ask of `import torch`, as a CPU build would.

The real one needs gigabytes of CUDA libraries to import, and cannot import across architectures.
"""

from types import SimpleNamespace

from torch import utils as utils

cpu = SimpleNamespace(get_capabilities=dict)  # ask_setup.py puts the target's here
version = SimpleNamespace(cuda=None, hip=None, xpu=None)
