// Gives vLLM's attention a tile that fits the registers of AVX2.
//
// This header is found before vLLM's own of the same name, which its attention reads first.
#pragma once

#include_next "cpu/cpu_arch_macros.h"

#include "forge/tile.h"

namespace cpu_attention {
namespace {

// The tiles read a block of the KV cache across its rows, in an order that the CPU cannot foresee.
// So they fetch the next block in order meanwhile. The addition `prefetch` says where that lies.
thread_local const void* next_block;

template <typename Number>
struct FittedTile {
  template <auto phase, int32_t k_size>
  static void gemm(int32_t rows, float* a, Number* b, float* c, int64_t a_stride, int64_t b_stride,
                   int64_t c_stride, int32_t /* block_size */, int32_t steps, bool add) {
    const Number* soon = next_block ? static_cast<const Number*>(next_block) : b;
    if (next_block) next_block = soon + 32 * steps;
    const forge::Columns<Number> columns{b, 16, b_stride, {soon, soon + 16 * steps}};
    forge::multiply_tile(rows, a, a_stride, columns, steps, c, c_stride, add);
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
