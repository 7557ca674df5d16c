// What both of our linear operators do with torch's tensors.
#pragma once

#include <torch/all.h>

#include <optional>

namespace forge {

// The tokens as rows, each with its values side by side.
inline at::Tensor as_rows(const at::Tensor& x) {
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "the input of a linear layer has no columns");
  const at::Tensor rows = x.reshape({-1, x.size(-1)});
  return rows.stride(1) == 1 ? rows : rows.contiguous();
}

inline at::Tensor result_for(const at::Tensor& x, int64_t outputs) {
  auto sizes = x.sizes().vec();
  sizes.back() = outputs;
  return at::empty(sizes, x.options());
}

// Undefined if there is none.
inline at::Tensor bias_for(const at::Tensor& out, const std::optional<at::Tensor>& bias) {
  if (!bias) return {};
  TORCH_CHECK(bias->numel() == out.size(-1), "the bias does not have one value for each output");
  return bias->to(out.scalar_type()).contiguous();
}

// torch checks here that the tensor has this type.
template <typename Number>
const Number* values(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<Number>() : nullptr;
}

}  // namespace forge
