#include "forge/operands.h"
#include "packed.h"
#include "unpacked.h"

namespace forge {

static at::Tensor pack_16bit(const at::Tensor& weight) {
  TORCH_CHECK(weight.dim() == 2, "the weight of a linear layer must be a matrix");
  const int64_t outputs = weight.size(0), lacking = 32 * divide_up(outputs, 32) - outputs;
  const int64_t together = packed::inputs_together(weight.scalar_type() == at::kBFloat16);
  const int64_t odd = weight.size(1) % together, steps = divide_up(weight.size(1), together);
  const at::Tensor whole =
      lacking || odd ? at::constant_pad_nd(weight, {0, odd, 0, lacking}) : weight;
  return whole.reshape({-1, 16, steps, together}).transpose(1, 2).contiguous();
}

// `weight` is a matrix, or what pack_16bit made of one.
static at::Tensor linear_16bit(const at::Tensor& x, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, int64_t outputs) {
  const at::Tensor rows = as_rows(x), stored = weight.contiguous();
  const int64_t inputs = rows.size(1);
  const int64_t together = packed::inputs_together(x.scalar_type() == at::kBFloat16);
  const bool is_packed = stored.sizes().equals(
      {2 * divide_up(outputs, 32), divide_up(inputs, together), 16, together});
  TORCH_CHECK(is_packed || stored.sizes().equals({outputs, inputs}), "a weight of shape ",
              weight.sizes(), " does not have ", inputs, " inputs and ", outputs, " outputs");
  const at::Tensor out = result_for(x, outputs), added = bias_for(out, bias);
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "linear_16bit", [&] {
    const auto run = [&]<typename Product>() {
      Product{.x = values<scalar_t>(rows),
              .weight = values<scalar_t>(stored),
              .bias = values<scalar_t>(added),
              .out = out.data_ptr<scalar_t>(),
              .tokens = rows.size(0),
              .inputs = inputs,
              .outputs = outputs,
              .x_stride = rows.stride(0)}
          .run();
    };
    is_packed ? run.operator()<packed::Product<scalar_t>>()
              : run.operator()<unpacked::Product<scalar_t>>();
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(_C, library) {
  library.def("pack_16bit(Tensor weight) -> Tensor");
  library.impl("pack_16bit", at::kCPU, &pack_16bit);
  library.def("linear_16bit(Tensor x, Tensor weight, Tensor? bias, int outputs) -> Tensor");
  library.impl("linear_16bit", at::kCPU, &linear_16bit);
}

}  // namespace forge
