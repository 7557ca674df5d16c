// Gives vLLM's attention a tile that fits the registers of AVX2.
//
// This header is found before vLLM's own of the same name, which its attention reads first.
#pragma once

#include_next "cpu/cpu_arch_macros.h"

#include "forge/tile.h"

namespace cpu_attention {
namespace {

template <typename Number>
struct FittedTile {
  template <auto phase, int32_t k_size>
  static void gemm(int32_t rows, float* a, Number* b, float* c, int64_t a_stride, int64_t b_stride,
                   int64_t c_stride, int32_t /* block_size */, int32_t steps, bool add) {
    forge::multiply_tile<false, Number>(rows, a, a_stride, {b, 16, b_stride}, steps, c, c_stride,
                                        add);
  }
};

template <typename Number>
class TileGemm82;
template <>
class TileGemm82<float> : public FittedTile<float> {};
template <>
class TileGemm82<c10::Half> : public FittedTile<c10::Half> {};
template <>
class TileGemm82<c10::BFloat16> : public FittedTile<c10::BFloat16> {};

}  // namespace
}  // namespace cpu_attention
