// The product with the inputs as they are. The weights become floats on their way to it.
#pragma once

#include <algorithm>

#include "panel.h"

namespace forge::quantized {

template <int Tokens>
[[gnu::noinline]] void add_unpacked(const Floats* weights, const float* const* x, int64_t start,
                                    int64_t end, Floats* out) {
  constexpr int Vectors = std::min(kVectors, Tokens > 2 && kRegisters == 16 ? 2 : 4);
  for (int part = 0; part < kVectors; part += Vectors) {
    Floats sums[Tokens][Vectors];
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = out[t * kVectors + part + v];
    }
    const Floats* row = weights + part;
    for (int64_t k = start; k < end; ++k, row += kVectors) {
      FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
        FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] += row[v] * x[t][k];
      }
    }
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) out[t * kVectors + part + v] = sums[t][v];
    }
  }
}

template <typename Format>
struct Exact {
  static constexpr int kBlock = 8;  // a group has a multiple of this
  static constexpr int kTile = 6;
  static constexpr int kAtOnce = 128;  // inputs whose unpacked weights stay in the first cache

  struct Block {
    float values[kBlock];
  };

  static void fill(const float* x, Block& block) { std::copy_n(x, kBlock, block.values); }

  // Calls `use` with each input from `start` to `end`, a vector's number, and its weights.
  template <typename Use>
  FORGE_INLINE static void each_weight(const Panel& panel, int64_t start, int64_t end, Use use) {
    for (int64_t k = start, group = start / panel.group; k < end; ++group) {
      Floats scales[kVectors], zeros[kVectors];
      panel.read_scales(group, scales);
      FORGE_UNROLL for (int v = 0; v < kVectors; ++v) {
        scales[v] *= kUnit<Format>;
        zeros[v] = (panel.zeros ? panel.read_zeros(group, v) : Floats{}) + kUnpackedZero<Format>;
        zeros[v] *= scales[v];
      }
      for (const int64_t last = std::min(end, (group + 1) * panel.group); k < last; k += kBlock) {
        const uint32_t* words = panel.words + k * Format::kBits;
        FORGE_UNROLL for (int i = 0; i < kBlock * Format::kBits; i += 16) {
          __builtin_prefetch(words + 1024 + i);
        }
        FORGE_UNROLL for (int i = 0; i < kBlock; ++i) {
          FORGE_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats scaled = unpack<Format>(words, v, i) * scales[v];
            use(k + i, v, std::is_same_v<Format, Fp8> ? scaled : scaled - zeros[v]);
          }
          asm volatile("" ::: "memory");  // or GCC keeps the loaded words, and runs out of registers
        }
      }
    }
  }

  static void multiply(const Panel& panel, const Block* const* x, int tokens, Floats* out) {
    if (tokens == 1) {
      const float* values = x[0]->values;
      Floats sums[kVectors] = {};
      each_weight(panel, 0, panel.inputs,
                  [&](int64_t k, int v, Floats weights) FORGE_INLINED { sums[v] += weights * values[k]; });
      FORGE_UNROLL for (int v = 0; v < kVectors; ++v) out[v] = sums[v];
      return;
    }
    std::fill_n(out, tokens * kVectors, Floats{});
    for (int64_t start = 0; start < panel.inputs; start += kAtOnce) {
      Floats unpacked[kAtOnce][kVectors];
      const int64_t end = std::min(panel.inputs, start + kAtOnce);
      each_weight(panel, start, end,
                  [&](int64_t k, int v, Floats weights) FORGE_INLINED { unpacked[k - start][v] = weights; });
      for (int t = 0; t < tokens; t += kTile) {
        with_constant<kTile>(std::min(kTile, tokens - t), [&](auto count) {
          add_unpacked<count>(unpacked[0], (const float* const*)x + t, start, end, out + t * kVectors);
        });
      }
    }
  }
};

}  // namespace forge::quantized
