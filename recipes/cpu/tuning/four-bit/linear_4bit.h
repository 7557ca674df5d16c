// out = x * ((weight - zero) * scale) + bias, with 4-bit weights.
//
// The weights lie in panels of kPanel outputs. In a panel, each output has one word for every
// eight inputs, as in GPTQ. A group of inputs shares a scale and a zero for each output.
#pragma once

#include <algorithm>
#include <memory>

#include "forge/vectors.h"
#include "inputs.h"

namespace forge::linear_4bit {

constexpr int kTokensAtOnce = 192;  // their inputs stay in the last cache

template <typename Number, typename Inputs>
struct Product {
  static constexpr int kTile = Inputs::kTile;

  const Number* x;
  const uint32_t* weight;  // [panel][inputs / 8][kPanel]
  const Number* scales;    // [panel][groups][kPanel]
  const Number* zeros;     // the same
  const Number* bias;
  Number* out;
  int64_t tokens, inputs, outputs, groups, x_stride;

  // A tile holds the cells of its tokens, and then the total of each group's inputs.
  void fill_token(const Number* token, int in_tile, float* to) const {
    const int64_t group = inputs / groups;
    for (int64_t g = 0; g < groups; ++g) {
      to[(Inputs::cells(inputs) + g) * in_tile] =
          Inputs::fill(token + g * group, group, to + g * Inputs::cells(group) * in_tile, in_tile);
    }
  }

  template <int Tokens>
  void sum_tile(const float* held, int64_t panel, Floats* totals) const {
    constexpr int Vectors = std::min(kVectors, Tokens > 2 && kRegisters == 16 ? 2 : 4);
    const int64_t group = inputs / groups;
    for (int64_t g = 0; g < groups; ++g) {
      __builtin_prefetch(scales + (panel * groups + g + 8) * kPanel);
      __builtin_prefetch(zeros + (panel * groups + g + 8) * kPanel);
      Floats sums[Tokens * kVectors];
      const uint32_t* words = weight + (panel * inputs + g * group) / 8 * kPanel;
      for (int v = 0; v < kVectors; v += Vectors) {
        const float* cells = held + g * Inputs::cells(group) * Tokens;
        Inputs::template sum<Vectors, Tokens>(words + v * kLanes, group, cells, sums + v);
      }
      FORGE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (panel * groups + g) * kPanel + v * kLanes;
        const Floats scale = widen(scales + at), zero = widen(zeros + at);
        FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
          const float of_inputs = held[(Inputs::cells(inputs) + g) * Tokens + t];
          totals[t * kVectors + v] += scale * (sums[t * kVectors + v] - zero * of_inputs);
        }
      }
    }
  }

  void tile(const float* held, int64_t first_token, int in_tile, int64_t panel) const {
    Floats totals[kTile * kVectors] = {};
    with_constant<kTile>(in_tile, [&](auto n) { sum_tile<n>(held, panel, totals); });
    for (int t = 0; t < in_tile; ++t) {
      for (int64_t v = 0, n = panel * kPanel; v < kVectors && n < outputs; ++v, n += kLanes) {
        Floats total = totals[t * kVectors + v];
        if (bias) total += widen(bias + n, outputs - n);
        narrow(out + (first_token + t) * outputs + n, total, outputs - n);
      }
    }
  }

  void run() const {
    const int64_t width = Inputs::cells(inputs) + groups;
    const std::unique_ptr<float[]> held(
        new float[std::min<int64_t>(tokens, kTokensAtOnce) * width]);
#pragma omp parallel
    for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
      const int count = std::min<int64_t>(kTokensAtOnce, tokens - first);
#pragma omp for
      for (int t = 0; t < count; ++t) {
        const int start = t / kTile * kTile;
        fill_token(x + (first + t) * x_stride, std::min(kTile, count - start),
                   &held[start * width + t - start]);
      }
#pragma omp for schedule(guided)
      for (int64_t panel = 0; panel < divide_up(outputs, kPanel); ++panel) {
        for (int t = 0; t < count; t += kTile) {
          tile(&held[t * width], first + t, std::min(kTile, count - t), panel);
        }
      }
    }
  }
};

}  // namespace forge::linear_4bit
