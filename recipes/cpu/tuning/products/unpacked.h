// The product of packed.h, for a weight that has to stay as the checkpoint has it.
//
// It is a fifth slower for many tokens, but a tied embedding then needs no second copy.
#pragma once

#include <algorithm>
#include <memory>

#include "forge/vectors.h"

namespace forge::unpacked {

constexpr int kTile = 6;            // tokens that share one widened weight
constexpr int kTaskRows = 32;       // outputs that a thread takes at a time
constexpr int kTokensAtOnce = 192;  // their widened inputs stay in the last cache
constexpr int kCachedVectors = 24576 / sizeof(Floats);  // of inputs, in the first cache

template <typename Number>
void widen_token(const Number* x, int64_t inputs, int tokens_in_tile, Floats* to) {
  for (int64_t k = 0; k < inputs; k += kLanes, to += tokens_in_tile) *to = widen(x + k, inputs - k);
}

template <int Rows, int Tokens, typename Number>
[[gnu::noinline]] void add_products(const Number* const* rows, int64_t start, int64_t end,
                                    const Floats* x, Floats* sums, int64_t ahead) {
  Floats sum[Tokens][Rows];
  FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
    FORGE_UNROLL for (int r = 0; r < Rows; ++r) sum[t][r] = sums[t * kTaskRows + r];
  }
  for (int64_t k = start; k < end; k += kLanes, x += Tokens) {
    Floats weight[Rows];
    FORGE_UNROLL for (int r = 0; r < Rows; ++r) {
      __builtin_prefetch(rows[r] + k + ahead, 0, 2);
      weight[r] = widen(rows[r] + k);
    }
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int r = 0; r < Rows; ++r) sum[t][r] += weight[r] * x[t];
    }
  }
  FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
    FORGE_UNROLL for (int r = 0; r < Rows; ++r) sums[t * kTaskRows + r] = sum[t][r];
  }
}

// Lane i of the result is the sum of all lanes of vectors[i]. It overwrites the vectors.
template <int Distance = kLanes / 2>
FORGE_INLINE Floats sum_each(Floats* vectors) {
  Ints own, partner;
  FORGE_UNROLL for (int i = 0; i < kLanes; ++i) {
    own[i] = i + (i & Distance ? kLanes : 0);
    partner[i] = own[i] ^ Distance;
  }
  FORGE_UNROLL for (int i = 0; i < Distance; ++i) {
    const Floats a = vectors[i], b = vectors[i + Distance];
    vectors[i] = __builtin_shuffle(a, b, own) + __builtin_shuffle(a, b, partner);
  }
  if constexpr (Distance > 1) return sum_each<Distance / 2>(vectors);
  return vectors[0];
}

template <typename Number>
struct Product {
  const Number *x, *weight, *bias;
  Number* out;
  int64_t tokens, inputs, outputs, x_stride;

  template <int Tokens>
  void sum_tile(const Floats* widened, int64_t first_row, int count, Floats* sums) const {
    constexpr int Rows = Tokens > 2 && kRegisters == 16 ? 2 : 4;
    constexpr int64_t kAtOnce = kCachedVectors / Tokens * kLanes;
    const int64_t whole = inputs / kLanes * kLanes, at_once = Tokens > 2 ? kAtOnce : whole;
    const Number* rows[kTaskRows];
    for (int r = 0; r < kTaskRows; ++r) {
      rows[r] = weight + (first_row + std::min(r, count - 1)) * inputs;
    }
    for (int64_t k = 0; k < whole; k += at_once) {
      for (int r = 0; r < count; r += Rows) {
        add_products<Rows, Tokens>(rows + r, k, std::min(k + at_once, whole),
                                   widened + k / kLanes * Tokens, sums + r, Rows * inputs);
      }
    }
    for (int r = 0; whole < inputs && r < count; ++r) {
      const Floats rest = widen(rows[r] + whole, inputs - whole);
      for (int t = 0; t < Tokens; ++t) {
        sums[t * kTaskRows + r] += rest * widened[whole / kLanes * Tokens + t];
      }
    }
  }

  void tile(const Floats* widened, int64_t first_token, int in_tile, int64_t first_row) const {
    const int count = std::min<int64_t>(kTaskRows, outputs - first_row);
    Floats sums[kTile * kTaskRows];
    std::fill_n(sums, in_tile * kTaskRows, Floats{});
    with_constant<kTile>(in_tile, [&](auto n) { sum_tile<n>(widened, first_row, count, sums); });
    for (int t = 0; t < in_tile; ++t) {
      for (int r = 0; r < count; r += kLanes) {
        Floats total = sum_each(sums + t * kTaskRows + r);
        if (bias) total += widen(bias + first_row + r, count - r);
        narrow(out + (first_token + t) * outputs + first_row + r, total, count - r);
      }
    }
  }

  void run() const {
    const int64_t width = divide_up(inputs, kLanes);
    const std::unique_ptr<Floats[]> widened(
        new Floats[std::min<int64_t>(tokens, kTokensAtOnce) * width]);
#pragma omp parallel
    for (int64_t first = 0; first < tokens; first += kTokensAtOnce) {
      const int count = std::min<int64_t>(kTokensAtOnce, tokens - first);
#pragma omp for
      for (int t = 0; t < count; ++t) {
        const int start = t / kTile * kTile;
        widen_token(x + (first + t) * x_stride, inputs, std::min(kTile, count - start),
                    &widened[start * width + t - start]);
      }
#pragma omp for schedule(guided)
      for (int64_t row = 0; row < outputs; row += kTaskRows) {
        for (int t = 0; t < count; t += kTile) {
          tile(&widened[t * width], first + t, std::min(kTile, count - t), row);
        }
      }
    }
  }
};

}  // namespace forge::unpacked
