// out = x * transposed(weight) + bias, with 16-bit weights that are widened in registers.
//
// The weights lie in panels of 16 outputs, as [panel][input][16], and the number of panels is even.
// A CPU with BF16 instructions multiplies pairs instead, so there each output has two inputs at once.
// Each sum is added up in one order, whatever the number of tokens and threads.
#pragma once

#include <algorithm>
#include <memory>

#include "forge/tile.h"

namespace forge::packed {

constexpr int kTile = 6;            // tokens that share one widened weight
constexpr int kTokensAtOnce = 192;  // their widened inputs stay in the last cache

#ifdef __AVX512BF16__
constexpr int inputs_together(bool is_bfloat16) { return is_bfloat16 ? 2 : 1; }

template <int Tokens>
[[gnu::noinline]] void multiply_pairs(const float* x, int64_t width, const float* weight,
                                      int64_t steps, float* out) {
  Floats sums[Tokens][2] = {};
  for (int64_t k = 0; k < steps; ++k, weight += 16) {
    FORGE_UNROLL for (int half = 0; half < 2; ++half) {
      __builtin_prefetch(weight + half * 16 * steps + 512);
      const auto pairs = load_as<__m512bh>(weight + half * 16 * steps);
      FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Bits inputs = Bits{} + load_as<uint32_t>(x + t * width + k);
        sums[t][half] = _mm512_dpbf16_ps(sums[t][half], pairs, (__m512bh)inputs);
      }
    }
  }
  FORGE_UNROLL for (int i = 0; i < 2 * Tokens; ++i) store(out + 16 * i, sums[i / 2][i % 2]);
}
#else
constexpr int inputs_together(bool) { return 1; }

template <int Tokens>
void multiply_pairs(const float*, int64_t, const float*, int64_t, float*);
#endif

template <typename Number>
struct Product {
  static constexpr bool kInPairs = inputs_together(std::is_same_v<Number, c10::BFloat16>) == 2;

  const Number *x, *weight, *bias;
  Number* out;
  int64_t tokens, inputs, outputs, x_stride;

  void tile(const float* widened, int64_t width, int64_t first_token, int in_tile,
            int64_t first_output) const {
    float sums[kTile * 32];
    if constexpr (kInPairs) {
      const int64_t steps = divide_up(inputs, 2);
      const float* pairs = reinterpret_cast<const float*>(weight) + first_output * steps;
      with_constant<kTile>(in_tile,
                           [&](auto n) { multiply_pairs<n>(widened, width, pairs, steps, sums); });
    } else {
      const auto panels = streamed(weight + first_output * inputs, 16 * inputs);
      multiply_tile(in_tile, widened, width, panels, inputs, sums, 32, false);
    }
    for (int t = 0; t < in_tile; ++t) {
      for (int64_t i = 0, n = first_output; i < 32 && n < outputs; i += kLanes, n += kLanes) {
        Floats total = widen(sums + 32 * t + i);
        if (bias) total += widen(bias + n, outputs - n);
        narrow(out + (first_token + t) * outputs + n, total, outputs - n);
      }
    }
  }

  void run() const {
    // An odd number of cache lines, or the rows of a tile would compete for one place in the cache.
    const int64_t width = 16 * (divide_up(inputs, 16) | 1);
    const std::unique_ptr<float[]> widened(
        new float[std::min<int64_t>(tokens, kTokensAtOnce) * width]);
#pragma omp parallel
    for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
      const int count = std::min<int64_t>(kTokensAtOnce, tokens - first);
      const int tiles = divide_up(count, kTile);
#pragma omp for
      for (int t = 0; t < count; ++t) {
        if constexpr (kInPairs) {
          widened[t * width + (inputs - 1) / 2] = 0;  // the partner of an odd last input
          std::memcpy(&widened[t * width], x + (first + t) * x_stride, 2 * inputs);
        }
        for (int64_t k = 0; !kInPairs && k < inputs; k += kLanes) {
          store(&widened[t * width + k], widen(x + (first + t) * x_stride + k, inputs - k));
        }
      }
#pragma omp for schedule(guided)
      for (int64_t output = 0; output < outputs; output += 32) {
        for (int t = 0, left = tiles; left; --left) {
          const int in_tile = divide_up(count - t, left);  // a last small tile would be slow
          tile(&widened[t * width], width, first + t, in_tile, output);
          t += in_tile;
        }
      }
    }
  }
};

}  // namespace forge::packed
