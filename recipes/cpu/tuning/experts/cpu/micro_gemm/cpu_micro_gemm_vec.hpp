// Gives vLLM's experts a tile that fits the registers of AVX2.
//
// This header is found before vLLM's own of the same name.
#pragma once

#include_next "cpu/micro_gemm/cpu_micro_gemm_vec.hpp"

#include "forge/tile.h"

namespace cpu_micro_gemm {
namespace {

template <typename scalar_t>
struct FittedTile {
  static constexpr int kRows = 8;     // the most that vLLM asks for
  static constexpr int kSteps = 256;  // the inputs are widened once, this many at a time

  static void gemm(DEFINE_CPU_MICRO_GEMM_PARAMS) {
    float widened[kRows * kSteps];
    for (int start = 0; start < k; start += kSteps) {
      const int steps = std::min(kSteps, k - start);
      for (int row = 0; row < m; ++row) {
        for (int i = 0; i < steps; i += forge::kLanes) {
          forge::store(widened + row * kSteps + i,
                       forge::widen(a_ptr + row * lda + start + i, steps - i));
        }
      }
      const auto b = forge::streamed<scalar_t>(b_ptr + 16 * start, b_n_group_stride);
      forge::multiply_tile(m, widened, kSteps, b, steps, c_ptr, ldc, accum_c || start > 0);
    }
  }
};

template <>
class TileGemm82<float> : public FittedTile<float> {};
template <>
class TileGemm82<c10::Half> : public FittedTile<c10::Half> {};
template <>
class TileGemm82<c10::BFloat16> : public FittedTile<c10::BFloat16> {};

}  // namespace
}  // namespace cpu_micro_gemm
