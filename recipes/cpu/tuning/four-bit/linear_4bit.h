// out = x * ((weight - zero) * scale) + bias, with 4-bit weights. The inputs are not rounded.
//
// The weights lie in panels of kPanel outputs. In a panel, each output has one word for every
// eight inputs, as in GPTQ. A group of inputs shares a scale and a zero for each output.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>

#include "forge/vectors.h"

namespace forge::linear_4bit {

constexpr int kPanel = 32;
constexpr int kTile = 6;            // tokens that share one unpacked weight
constexpr int kTokensAtOnce = 192;  // their widened inputs stay in the last cache
constexpr int kVectors = kPanel / kLanes;

// A weight is masked and stays in its place in the word, which multiplies it by a power of 16.
// Its input is divided by as much. Only the last one is moved, since it would count as negative.
constexpr float kDivided[8] = {1, 0x1p-4, 0x1p-8, 0x1p-12, 0x1p-16, 0x1p-20, 0x1p-24, 1};

FORGE_INLINE Floats unpack(const uint32_t* words, int place) {
  const Bits bits = load_as<Bits>(words);
  return __builtin_convertvector((Ints)(place < 7 ? bits & (15u << 4 * place) : bits >> 28), Floats);
}

// Sets `sums` to the products of one group, for a part of a panel.
template <int Vectors, int Tokens>
[[gnu::noinline]] void sum_group(const uint32_t* words, int64_t group, const float* x,
                                 Floats* sums) {
  Floats sum[Tokens][Vectors] = {};
  for (int64_t k = 0; k < group; k += 8, words += kPanel) {
    __builtin_prefetch(words + 32 * kPanel);
    if (Vectors * kLanes > 16) __builtin_prefetch(words + 32 * kPanel + 16);
    FORGE_UNROLL for (int place = 0; place < 8; ++place, x += Tokens) {
      Floats weight[Vectors];
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) weight[v] = unpack(words + v * kLanes, place);
      FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
        FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sum[t][v] += weight[v] * x[t];
      }
      // Or GCC keeps the loaded words, and runs out of registers.
      if (Tokens > 1) asm volatile("" ::: "memory");
    }
  }
  FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
    FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t * kVectors + v] = sum[t][v];
  }
}

template <typename Number>
struct Product {
  const Number* x;
  const uint32_t* weight;  // [panel][inputs / 8][kPanel]
  const Number* scales;    // [panel][groups][kPanel]
  const Number* zeros;     // the same
  const Number* bias;
  Number* out;
  int64_t tokens, inputs, outputs, groups, x_stride;

  // A tile holds the inputs of its tokens in turn, and then the total of each group's inputs.
  void widen_token(const Number* token, int in_tile, float* to) const {
    const int64_t group = inputs / groups;
    for (int64_t g = 0; g < groups; ++g) {
      float totals[8] = {};
      for (int64_t k = g * group; k < (g + 1) * group; k += 8) {
        FORGE_UNROLL for (int place = 0; place < 8; ++place) {
          const float value = token[k + place];
          totals[place] += value;
          to[(k + place) * in_tile] = value * kDivided[place];
        }
      }
      to[(inputs + g) * in_tile] = std::accumulate(totals, totals + 8, 0.0f);
    }
  }

  template <int Tokens>
  void sum_tile(const float* widened, int64_t panel, Floats* totals) const {
    constexpr int Vectors = std::min(kVectors, Tokens > 2 && kRegisters == 16 ? 2 : 4);
    const int64_t group = inputs / groups;
    for (int64_t g = 0; g < groups; ++g) {
      Floats sums[Tokens * kVectors];
      const uint32_t* words = weight + (panel * inputs + g * group) / 8 * kPanel;
      for (int v = 0; v < kVectors; v += Vectors) {
        sum_group<Vectors, Tokens>(words + v * kLanes, group, widened + g * group * Tokens, sums + v);
      }
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (panel * groups + g) * kPanel + v * kLanes;
        const Floats scale = widen(scales + at), zero = widen(zeros + at);
        for (int t = 0; t < Tokens; ++t) {
          const float of_inputs = widened[(inputs + g) * Tokens + t];
          totals[t * kVectors + v] += scale * (sums[t * kVectors + v] - zero * of_inputs);
        }
      }
    }
  }

  void tile(const float* widened, int64_t first_token, int in_tile, int64_t panel) const {
    Floats totals[kTile * kVectors] = {};
    with_constant<kTile>(in_tile, [&](auto n) { sum_tile<n>(widened, panel, totals); });
    for (int t = 0; t < in_tile; ++t) {
      for (int64_t v = 0, n = panel * kPanel; v < kVectors && n < outputs; ++v, n += kLanes) {
        Floats total = totals[t * kVectors + v];
        if (bias) total += widen(bias + n, outputs - n);
        narrow(out + (first_token + t) * outputs + n, total, outputs - n);
      }
    }
  }

  void run() const {
    const int64_t width = inputs + groups;
    const std::unique_ptr<float[]> widened(
        new float[std::min<int64_t>(tokens, kTokensAtOnce) * width]);
#pragma omp parallel
    for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
      const int count = std::min<int64_t>(kTokensAtOnce, tokens - first);
#pragma omp for
      for (int t = 0; t < count; ++t) {
        const int start = t / kTile * kTile;
        widen_token(x + (first + t) * x_stride, std::min(kTile, count - start),
                    &widened[start * width + t - start]);
      }
#pragma omp for schedule(guided)
      for (int64_t panel = 0; panel < divide_up(outputs, kPanel); ++panel) {
        for (int t = 0; t < count; t += kTile) {
          tile(&widened[t * width], first + t, std::min(kTile, count - t), panel);
        }
      }
    }
  }
};

}  // namespace forge::linear_4bit
