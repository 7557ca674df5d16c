// Shadows torch's umbrella header. The kernels use tensors, dispatch and parallel loops; the rest
// of it is the C++ training front end, which would take most of their compile time.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <torch/library.h>
#include <torch/types.h>
