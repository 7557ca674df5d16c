#include "exact.h"
#include "forge/operands.h"
#include "product.h"
#include "quantize.h"
#include "rounded.h"

namespace forge::quantized {

static Numbers numbers(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto type = tensor.scalar_type();
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
              "quantised layers do not run in ", type);
  const auto narrow = type == at::kHalf ? Numbers::kFloat16 : Numbers::kBFloat16;
  return {type == at::kFloat ? Numbers::kFloat32 : narrow, tensor.data_ptr()};
}

template <typename Format>
static void run(const Product& product, bool rounds_inputs) {
  const int64_t group = product.weights.group;
  const bool is_one_group = group >= product.weights.inputs;
  TORCH_CHECK(is_one_group || group % 8 == 0, "a group must have a multiple of 8 inputs");
  if constexpr (!std::is_same_v<Format, Fp8>) {
    if (rounds_inputs && (is_one_group || group % Format::kBlock == 0)) {
      return product.run<Rounded<Format>>();
    }
  }
  product.run<Exact<Format>>();
}

// _cpu_matrix.py packs the operands. With `chosen`, each row of `x` has as many rows in the result.
static at::Tensor multiply(const at::Tensor& x, const std::optional<at::Tensor>& bias,
                           const std::optional<at::Tensor>& chosen, const at::Tensor& weight,
                           const at::Tensor& scales, const std::optional<at::Tensor>& zeros,
                           const std::optional<at::Tensor>& factors, std::string_view format,
                           int64_t group, int64_t outputs, bool rounds_inputs) {
  const at::Tensor rows = as_rows(x);
  const int64_t inputs = rows.size(1), padded = 32 * divide_up(inputs, 32);
  const int64_t experts = scales.size(0), panels = divide_up(outputs, kPanel);
  const int64_t words = padded * (format.ends_with('4') ? 4 : 8);
  TORCH_CHECK(group > 0, "a group must have inputs");
  const auto has = [&](const std::optional<at::Tensor>& part, int64_t each) {
    return !part || (part->is_contiguous() && part->numel() == experts * each);
  };
  const int64_t in_scales = panels * divide_up(inputs, group) * kPanel;
  TORCH_CHECK(has(weight, panels * words) && has(scales, in_scales) && has(zeros, in_scales) &&
                  has(factors, outputs) && has(bias, outputs),
              "the weights are not packed for ", inputs, " inputs and ", outputs, " outputs");
  const at::Tensor ids = chosen ? chosen->to(at::kInt).contiguous() : at::Tensor();
  const at::Tensor out =
      chosen ? at::empty({ids.numel(), outputs}, x.options()) : result_for(x, outputs);
  if (!out.numel()) return out;
  const int32_t* id = values<int32_t>(ids);
  TORCH_CHECK(!id || (rows.size(0) && ids.numel() % rows.size(0) == 0 &&
                      *std::max_element(id, id + ids.numel()) < experts),
              "the chosen experts do not fit the inputs or the weights");
  const Product product{
      .x = numbers(rows),
      .bias = numbers(bias.value_or(at::Tensor())),
      .out = numbers(out),
      .weights = {reinterpret_cast<const uint32_t*>(values<int32_t>(weight)), numbers(scales),
                  zeros ? values<int8_t>(*zeros) : nullptr, inputs, group},
      .factors = factors ? values<float>(*factors) : nullptr,
      .chosen = id,
      .x_rows = rows.size(0),
      .x_stride = rows.stride(0),
      .out_rows = out.numel() / outputs,
      .outputs = outputs,
      .words_in_panel = words};
  if (format == "int4") run<Int4>(product, rounds_inputs);
  else if (format == "fp4") run<Fp4>(product, rounds_inputs);
  else if (format == "int8") run<Int8>(product, rounds_inputs);
  else if (format == "fp8") run<Fp8>(product, rounds_inputs);
  else TORCH_CHECK(false, "there is no format ", format);
  return out;
}

// The bytes and the scales of each row, as a checkpoint would hold them.
static std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& weight, int64_t bits) {
  TORCH_CHECK(weight.dim() == 2 && (bits == 4 || bits == 8), "only a matrix goes to 4 or 8 bits");
  const at::Tensor rows = as_rows(weight);
  const int64_t groups = divide_up(rows.size(1), kGroup), bytes = kGroup * bits / 8;
  const at::Tensor codes = at::empty({rows.size(0), groups * bytes}, at::kByte);
  const at::Tensor scales = at::empty({rows.size(0), groups}, at::kBFloat16);
  const Product reader{.x = numbers(rows),
                       .weights = {.inputs = rows.size(1)},
                       .x_stride = rows.stride(0)};
  uint8_t* const code = codes.data_ptr<uint8_t>();
  c10::BFloat16* const scale = scales.data_ptr<c10::BFloat16>();
  const int64_t count = scales.numel();
#pragma omp parallel for
  for (int64_t at = 0; at < count; ++at) {
    float weights[kGroup];
    reader.read(at / groups, at % groups * kGroup, weights);
    scale[at] = quantize_group(weights, bits, code + at * bytes);
  }
  return {codes, scales};
}

TORCH_LIBRARY_FRAGMENT(_C, library) {
  library.def(
      "multiply_quantized(Tensor x, Tensor? bias, Tensor? chosen, Tensor weight, Tensor scales, "
      "Tensor? zeros, Tensor? factors, str format, int group, int outputs, bool rounds_inputs) "
      "-> Tensor");
  library.impl("multiply_quantized", at::kCPU, &multiply);
  library.def("quantize_groups(Tensor weight, int bits) -> (Tensor, Tensor)");
  library.impl("quantize_groups", at::kCPU, &quantize);
}

}  // namespace forge::quantized
