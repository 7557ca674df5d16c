#include "linear_4bit.h"

#include "forge/operands.h"

namespace forge::linear_4bit {

static at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& scales,
                         const at::Tensor& zeros, const std::optional<at::Tensor>& bias,
                         int64_t outputs, bool rounds_inputs) {
  const at::Tensor rows = as_rows(x);
  const int64_t inputs = rows.size(1), panels = divide_up(outputs, kPanel), groups = scales.size(1);
  TORCH_CHECK(groups > 0 && inputs % (8 * groups) == 0, "a group must have a multiple of 8 inputs");
  const auto has_rows = [&](const at::Tensor& part, int64_t count) {
    return part.is_contiguous() && part.sizes().equals({panels, count, kPanel});
  };
  TORCH_CHECK(has_rows(weight, inputs / 8) && has_rows(scales, groups) && has_rows(zeros, groups),
              "the 4-bit weights are not packed for ", inputs, " inputs and ", outputs, " outputs");
  const at::Tensor out = result_for(x, outputs), added = bias_for(out, bias);
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "linear_4bit", [&] {
    const auto run = [&]<typename Inputs>() {
      Product<scalar_t, Inputs>{
          .x = values<scalar_t>(rows),
          .weight = reinterpret_cast<const uint32_t*>(values<int32_t>(weight)),
          .scales = values<scalar_t>(scales),
          .zeros = values<scalar_t>(zeros),
          .bias = values<scalar_t>(added),
          .out = out.data_ptr<scalar_t>(),
          .tokens = rows.size(0),
          .inputs = inputs,
          .outputs = outputs,
          .groups = groups,
          .x_stride = rows.stride(0)}
          .run();
    };
    const bool has_whole_blocks = inputs / groups % Rounded::kBlock == 0;
    rounds_inputs && has_whole_blocks ? run.operator()<Rounded>() : run.operator()<Exact>();
  });
  return out;
}

TORCH_LIBRARY_FRAGMENT(_C, library) {
  library.def(
      "linear_4bit(Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor? bias, "
      "int outputs, bool rounds_inputs) -> Tensor");
  library.impl("linear_4bit", at::kCPU, &linear);
}

}  // namespace forge::linear_4bit
