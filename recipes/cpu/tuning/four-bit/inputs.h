// Two ways to hold the inputs of a 4-bit layer, each with its product for one group of weights.
//
// Both fill cells of 32 bits. In a tile, the cells of its tokens take turns.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "forge/dots.h"
#include "forge/vectors.h"

namespace forge::linear_4bit {

constexpr int kPanel = 32;
constexpr int kVectors = kPanel / kLanes;

FORGE_INLINE void prefetch(const uint32_t* words, int vectors) {
  __builtin_prefetch(words + 32 * kPanel);
  if (vectors * kLanes > 16) __builtin_prefetch(words + 32 * kPanel + 16);
}

// As floats.
struct Exact {
  static constexpr int kTile = 6;  // tokens that share one unpacked weight

  // A weight is masked and stays in its place in the word, which multiplies it by a power of 16.
  // Its input is divided by as much. Only the last one is moved, since it would count as negative.
  static constexpr float kDivided[8] = {1, 0x1p-4, 0x1p-8, 0x1p-12, 0x1p-16, 0x1p-20, 0x1p-24, 1};

  static constexpr int64_t cells(int64_t inputs) { return inputs; }

  // Returns the total of the inputs, as the cells hold them.
  template <typename Number>
  static float fill(const Number* x, int64_t group, float* to, int step) {
    float totals[8] = {};
    for (int64_t k = 0; k < group; k += 8) {
      FORGE_UNROLL for (int place = 0; place < 8; ++place) {
        const float value = x[k + place];
        totals[place] += value;
        to[(k + place) * step] = value * kDivided[place];
      }
    }
    return std::accumulate(totals, totals + 8, 0.0f);
  }

  FORGE_INLINE static Floats unpack(const uint32_t* words, int place) {
    const Bits bits = load_as<Bits>(words);
    const Bits masked = place < 7 ? bits & (15u << 4 * place) : bits >> 28;
    return __builtin_convertvector((Ints)masked, Floats);
  }

  // Sets `sums` to the products of one group, for a part of a panel.
  template <int Vectors, int Tokens>
  [[gnu::noinline]] static void sum(const uint32_t* words, int64_t group, const float* x,
                                    Floats* sums) {
    Floats sum[Tokens][Vectors] = {};
    for (int64_t k = 0; k < group; k += 8, words += kPanel) {
      prefetch(words, Vectors);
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
};

// As bytes, with a scale for each block. The lower halves of a word's bytes hold the weights 0, 2,
// 4 and 6, so one cell has those inputs and the next has the odd ones. The scale comes last.
struct Rounded {
  static constexpr int kTile = 4;
  static constexpr int kBlock = 32;

  static constexpr int64_t cells(int64_t inputs) { return inputs / kBlock * (kBlock / 4 + 1); }

  template <typename Number>
  static float fill(const Number* x, int64_t group, float* to, int step) {
    float total = 0;
    for (int64_t k = 0; k < group; k += kBlock) {
      Floats values[kBlock / kLanes];
      Ints sizes = {}, sums = {};  // compared as integers, so that a NaN is the largest and stays
      FORGE_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
        const Ints size = (Ints)(values[v] = widen(x + k + v * kLanes)) & 0x7fffffff;
        sizes = size > sizes ? size : sizes;
      }
      int32_t size = 0, sum = 0, rounded[kBlock];
      FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) size = std::max(size, sizes[lane]);
      const float scale = std::bit_cast<float>(size) / 127;
      const float inverse = std::isnormal(scale) ? 1 / scale : 0;
      FORGE_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
        // Beside this number, a float has no room for a fraction, and its low bits are the integer.
        const Ints whole = (Ints)((Bits)(values[v] * inverse + 0x1.8p23f) << 24) >> 24;
        store(rounded + v * kLanes, whole);
        sums += whole;
      }
      FORGE_UNROLL for (int cell = 0; cell < kBlock / 4; ++cell, to += step) {
        const int32_t* first = rounded + cell / 2 * 8 + cell % 2;
        const int8_t bytes[4] = {int8_t(first[0]), int8_t(first[2]), int8_t(first[4]),
                                 int8_t(first[6])};
        std::memcpy(to, bytes, sizeof bytes);
      }
      *to = scale, to += step;
      FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
      total += scale * sum;
    }
    return total;
  }

  template <int Vectors, int Tokens>
  FORGE_INLINE static void sum(const uint32_t* words, int64_t group, const float* x, Floats* sums) {
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t * kVectors + v] = Floats{};
    }
    for (int64_t k = 0; k < group; k += kBlock, words += kBlock / 8 * kPanel, x += Tokens) {
      Dots dots[Tokens][Vectors];
      FORGE_UNROLL for (int cell = 0; cell < kBlock / 4; ++cell, x += Tokens) {
        const uint32_t* row = words + cell / 2 * kPanel;
        if (cell % 2 == 0) prefetch(row, Vectors);
        Bits weight[Vectors];
        FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
          weight[v] = load_as<Bits>(row + v * kLanes) >> cell % 2 * 4 & 0x0f0f0f0f;
        }
        FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Bits inputs = Bits{} + load_as<uint32_t>(x + t);
          FORGE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v].add(weight[v], inputs);
        }
        asm volatile("" ::: "memory");  // as in Exact
      }
      FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
        FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[t * kVectors + v] += dots[t][v].total() * x[t];
        }
      }
    }
  }
};

}  // namespace forge::linear_4bit
