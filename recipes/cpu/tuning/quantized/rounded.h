// The product with inputs that are rounded to integers, with a scale for each small block of them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "panel.h"

namespace forge::quantized {

template <typename Format>
struct Rounded {
  using Dots = Format::Dots;
  static constexpr int kBlock = Format::kBlock;
  static constexpr int kTile = kLanes == 16 ? 6 : 4;  // tokens that share an unpacked weight

  struct Block {
    int8_t values[kBlock];
    uint32_t start;  // of the sums
    float scale, total;
  };

  static void fill(const float* x, Block& block) {
    Ints sizes = {};  // compared as integers, so that a NaN is the largest and stays
    const auto count = [&](Floats values) {
      const Ints size = (Ints)values & 0x7fffffff;
      sizes = size > sizes ? size : sizes;
    };
    FORGE_UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
      count(widen(x + k));
      if (Dots::kLimitsPairs) count(widen(x + k) + (Floats)(load_as<Pairs>(x + k) >> 32));
    }
    int32_t size = 0, rounded[kBlock], sums[2] = {};
    FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) size = std::max(size, sizes[lane]);
    const float scale = std::bit_cast<float>(size) / Dots::kLargest;
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    FORGE_UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      // Beside this number, a float has no room for a fraction, and its low bits are the integer.
      store(rounded + k, widen(x + k) * inverse + 0x1.8p23f);
    }
    FORGE_UNROLL for (int at = 0; at < kBlock; ++at) {
      block.values[at] = int8_t(rounded[Format::input(at)]);
      sums[at / 2 % Dots::kSumsInLane] += block.values[at];
    }
    const uint32_t low = -Format::kZero * sums[0], high = -Format::kZero * sums[1];
    block.start = Dots::kSumsInLane == 1 ? low : (low & 0xffff) | high << 16;
    block.scale = scale * kUnit<Format>;
    block.total = block.scale * (sums[0] + sums[1]);
  }

  template <int Tokens, int Vectors>
  FORGE_INLINE static void add_block(const uint32_t* words, const Block* const* x,
                                     const Floats* scales, Floats* totals) {
    Dots dots[Tokens][Vectors];
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v].sums = Bits{} + x[t]->start;
    }
    FORGE_UNROLL for (int step = 0; step < kBlock / 4; ++step) {
      Bits weights[Vectors];
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        weights[v] = Format::piece(words + v * kLanes, step);
      }
      FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Bits inputs = Bits{} + load_as<uint32_t>(x[t]->values + step * 4);
        FORGE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v].add(weights[v], inputs);
      }
      asm volatile("" ::: "memory");  // or GCC keeps the loaded words, and runs out of registers
    }
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) {
      FORGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        totals[t * kVectors + v] += dots[t][v].total() * (scales[v] * x[t]->scale);
      }
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void tile(const Panel panel, const Block* const* rows, Floats* out) {
    constexpr int Vectors = std::min(kVectors, Tokens > 2 && kRegisters == 16 ? 2 : 4);
    const int64_t blocks = divide_up(panel.inputs, kBlock);
    const int64_t in_group = divide_up(panel.group, kBlock);
    const Block* x[Tokens];
    FORGE_UNROLL for (int t = 0; t < Tokens; ++t) x[t] = rows[t];
    Floats totals[Tokens * kVectors] = {}, scales[kVectors];
    const uint32_t* words = panel.words;
    for (int64_t b = 0, group = 0; b < blocks; ++group) {
      panel.read_scales(group, scales);
      for (const int64_t end = std::min(blocks, b + in_group); b < end; ++b) {
        prefetch_after<Format>(words);
        FORGE_UNROLL for (int v = 0; v < kVectors; v += Vectors) {
          add_block<Tokens, Vectors>(words + v * kLanes, x, scales + v, totals + v);
        }
        words += kWordsInBlock<Format>;
        FORGE_UNROLL for (int t = 0; t < Tokens; ++t) ++x[t];
      }
    }
    FORGE_UNROLL for (int i = 0; i < Tokens * kVectors; ++i) out[i] = totals[i];
  }

  static void subtract_zeros(const Panel& panel, const Block* const* x, int tokens, Floats* out) {
    const int64_t blocks = divide_up(panel.inputs, kBlock);
    const int64_t in_group = divide_up(panel.group, kBlock);
    for (int64_t first = 0, group = 0; first < blocks; first += in_group, ++group) {
      Floats zeros[kVectors];
      panel.read_scales(group, zeros);
      FORGE_UNROLL for (int v = 0; v < kVectors; ++v) zeros[v] *= panel.read_zeros(group, v);
      for (int t = 0; t < tokens; ++t) {
        float total = 0;
        for (int64_t b = first; b < std::min(blocks, first + in_group); ++b) total += x[t][b].total;
        FORGE_UNROLL for (int v = 0; v < kVectors; ++v) out[t * kVectors + v] -= zeros[v] * total;
      }
    }
  }

  static void multiply(const Panel& panel, const Block* const* x, int tokens, Floats* out) {
    for (int t = 0; t < tokens; t += kTile) {
      with_constant<kTile>(std::min(kTile, tokens - t),
                           [&](auto count) { tile<count>(panel, x + t, out + t * kVectors); });
    }
    if (panel.zeros) subtract_zeros(panel, x, tokens, out);
  }
};

}  // namespace forge::quantized
