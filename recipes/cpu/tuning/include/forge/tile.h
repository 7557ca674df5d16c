// A few rows of a product with 32 columns, for attention, experts and dense layers.
//
// vLLM's own tile has 8 by 32 sums. Those fit the registers of AVX-512, but take twice as many as
// AVX2 has, so there each of them goes through memory at every step.
#pragma once

#include <algorithm>

#include "forge/vectors.h"

namespace forge {

// The 32 columns are two halves of 16. Each has one row for every step of the sum.
template <typename Number>
struct Columns {
  const Number* first;
  int64_t to_second_half, to_next_row;
  const Number* soon[2];  // while each half is read, as many values are fetched from here
};

// Halves that each come from memory in order.
template <typename Number>
Columns<Number> streamed(const Number* first, int64_t to_second_half) {
  return {first, to_second_half, 16, {first + 1024, first + to_second_half + 1024}};
}

template <int Rows, int Halves, typename Number>
[[gnu::noinline]] void multiply_part(const float* a, int64_t a_stride, Columns<Number> b,
                                     int64_t steps, float* c, int64_t c_stride, bool add) {
  constexpr int InHalf = 16 / kLanes, Vectors = Halves * InHalf;
  Floats sum[Rows][Vectors];
  FORGE_UNROLL for (int r = 0; r < Rows; ++r) {
    FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
      sum[r][v] = add ? widen(c + r * c_stride + v * kLanes) : Floats{};
    }
  }
  for (int64_t k = 0; k < steps; ++k, b.first += b.to_next_row) {
    FORGE_UNROLL for (int half = 0; half < Halves; ++half) __builtin_prefetch(b.soon[half] + 16 * k);
    Floats column[Vectors];
    FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
      column[v] = widen(b.first + v / InHalf * b.to_second_half + v % InHalf * kLanes);
    }
    FORGE_UNROLL for (int r = 0; r < Rows; ++r) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += column[v] * a[r * a_stride + k];
    }
  }
  FORGE_UNROLL for (int r = 0; r < Rows; ++r) {
    FORGE_UNROLL for (int v = 0; v < Vectors; ++v) store(c + r * c_stride + v * kLanes, sum[r][v]);
  }
}

// c = a * b, or with `add`, c += a * b.
template <typename Number>
void multiply_tile(int rows, const float* a, int64_t a_stride, Columns<Number> b, int64_t steps,
                   float* c, int64_t c_stride, bool add) {
  while (rows > 0) {
    const int now = rows > 6 ? std::min(6, rows / 2) : rows;
    with_constant<6>(now, [&](auto count) {
      constexpr int Halves = count <= 2 || kLanes == 16 ? 2 : 1;  // if the registers suffice
      Columns<Number> part = b;
      for (int half = 0; half < 2; half += Halves, part.first += b.to_second_half) {
        multiply_part<count, Halves>(a, a_stride, part, steps, c + 16 * half, c_stride, add);
        part.soon[0] = b.soon[1];
      }
    });
    rows -= now, a += now * a_stride, c += now * c_stride;
  }
}

}  // namespace forge
