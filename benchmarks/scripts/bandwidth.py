"""Print how many bytes a second all cores read from memory. It needs torch."""

import timeit

import torch

values = torch.ones(1 << 14, 1 << 14)
ways = (values.sum, values.amax, lambda: values @ values[0])
print(values.nbytes / min(min(timeit.repeat(way, number=1, repeat=10)) for way in ways))
