// out = x * weight * factor + bias, for a dense layer or for experts.
//
// Each sum is added up in one order, whatever the number of tokens and threads.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "panel.h"

namespace forge::quantized {

constexpr int kTokensAtOnce = 192;  // their inputs stay in the last cache

struct Product {
  Numbers x, bias, out;   // the bias is [expert][outputs], and may lack its data
  Panel weights;          // the first of [expert][panel]
  const float* factors;   // as the bias
  const int32_t* chosen;  // for each row of `out`, its expert or -1; none for a dense layer
  int64_t x_rows, x_stride, out_rows, outputs, words_in_panel;

  // Rows of `out` that have one expert.
  struct Run {
    int64_t expert, first, count;
  };

  std::vector<Run> runs(std::vector<int32_t>& order) const {
    const auto expert = [&](int32_t row) { return chosen ? chosen[row] : 0; };
    std::iota(order.begin(), order.end(), 0);
    if (chosen) std::ranges::sort(order, {}, expert);
    std::vector<Run> found;
    for (int64_t at = 0; at < out_rows; ++at) {
      const int64_t own = expert(order[at]);
      if (found.empty() || found.back().expert != own || found.back().count == kTokensAtOnce) {
        found.push_back({own, at, 0});
      }
      ++found.back().count;
    }
    return found;
  }

  // Beyond the inputs, it gives zeros.
  [[gnu::noinline]] void read(int64_t row, int64_t start, float* to) const {
    x.at(row * x_stride + start, [&](auto* first) {
      for (int k = 0; k < 32; k += kLanes) {
        store(to + k, widen(first + k, weights.inputs - start - k));
      }
    });
  }

  [[gnu::noinline]] void write(const Floats* sums, int64_t row, int64_t expert, int64_t n) const {
    for (int v = 0; v < kVectors && n < outputs; ++v, n += kLanes) {
      const int64_t own = expert * outputs + n, left = outputs - n;
      Floats total = expert < 0 ? Floats{} : sums[v];
      if (factors && expert >= 0) total *= widen(factors + own, left);
      if (bias.first && expert >= 0) total += bias.at(own, [&](auto* at) { return widen(at, left); });
      out.at(row * outputs + n, [&](auto* at) { narrow(at, total, left); });
    }
  }

  Panel panel(int64_t number) const {
    const int64_t scales = number * divide_up(weights.inputs, weights.group) * kPanel;
    return {weights.words + number * words_in_panel, weights.scales.from(scales),
            weights.zeros ? weights.zeros + scales : nullptr, weights.inputs, weights.group};
  }

  template <typename Way>
  void run() const {
    using Block = Way::Block;
    const int64_t panels = divide_up(outputs, kPanel), repeats = out_rows / x_rows;
    // Odd, or the rows of a tile would compete for one place in the cache.
    const int64_t width = divide_up(weights.inputs, 32) * 32 / Way::kBlock | 1;
    const std::unique_ptr<Block[]> held(new Block[x_rows * width]);
    std::vector<int32_t> order(out_rows);
    const std::vector<Run> all = runs(order);
    std::vector<const Block*> rows(out_rows);
    for (int64_t at = 0; at < out_rows; ++at) rows[at] = &held[order[at] / repeats * width];
#pragma omp parallel
    {
#pragma omp for collapse(2)
      for (int64_t row = 0; row < x_rows; ++row) {
        for (int64_t k = 0; k < weights.inputs; k += 32) {
          float values[32];
          read(row, k, values);
          for (int i = 0; i < 32; i += Way::kBlock) {
            Way::fill(values + i, held[row * width + (k + i) / Way::kBlock]);
          }
        }
      }
#pragma omp for schedule(guided) nowait
      for (int64_t task = 0; task < int64_t(all.size()) * panels; ++task) {
        const auto [expert, first, count] = all[task / panels];
        const int64_t number = task % panels;
        Floats sums[kTokensAtOnce * kVectors];
        if (expert >= 0) Way::multiply(panel(expert * panels + number), &rows[first], count, sums);
        for (int t = 0; t < count; ++t) {
          write(sums + t * kVectors, order[first + t], expert, number * kPanel);
        }
      }
    }
  }
};

}  // namespace forge::quantized
