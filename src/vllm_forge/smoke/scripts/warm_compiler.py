"""Compile a trivial function, so that torch precompiles its C++ headers for the next process."""

import torch

if __name__ == "__main__":
    torch.compile(torch.sin)(torch.ones(64))
