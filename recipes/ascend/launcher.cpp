// The headers of the launcher that triton-ascend compiles. `install` builds and loads this.
#include <ATen/ATen.h>
#include <acl/acl.h>
#include <torch_npu/csrc/framework/OpCommand.h>

extern "C" int forge_launch() { return at::ones({2}).numel(); }
