"""Print how many bytes a second all cores read from memory. It needs torch."""

import timeit

import torch

values = torch.ones(1 << 14, 1 << 14)
print(values.nbytes / min(timeit.repeat(lambda: values @ values[0], number=1, repeat=20)))
