#include "linear_16bit.h"

#include "forge/operands.h"

namespace forge::linear_16bit {

static at::Tensor linear(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias) {
  const at::Tensor rows = as_rows(x), matrix = weight.contiguous();
  TORCH_CHECK(matrix.dim() == 2 && matrix.size(1) == rows.size(1), "an input of shape ", x.sizes(),
              " does not fit a weight of shape ", weight.sizes());
  const at::Tensor out = result_for(x, matrix.size(0)), added = bias_for(out, bias);
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "linear_16bit", [&] {
    Product<scalar_t>{.x = values<scalar_t>(rows),
                      .weight = values<scalar_t>(matrix),
                      .bias = values<scalar_t>(added),
                      .out = out.data_ptr<scalar_t>(),
                      .tokens = rows.size(0),
                      .inputs = rows.size(1),
                      .outputs = matrix.size(0),
                      .x_stride = rows.stride(0)}
        .run();
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(_C, library) {
  library.def("linear_16bit(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
  library.impl("linear_16bit", at::kCPU, &linear);
}

}  // namespace forge::linear_16bit
