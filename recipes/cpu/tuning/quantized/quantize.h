// Turns 32 weights into integers and one scale.
#pragma once

#include <algorithm>
#include <cmath>

#include "forge/vectors.h"

namespace forge::quantized {

constexpr int kGroup = 32;

// The nearest whole numbers from -limit to limit - 1.
FORGE_INLINE Floats levels(Floats values, float limit) {
  const Floats above = values > -limit ? values : -limit;
  return (above < limit - 1 ? above : limit - 1) + 0x1.8p23f - 0x1.8p23f;
}

FORGE_INLINE float sum_of(Floats values) {
  float sum = 0;
  FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// The largest weight goes to the negative end, which has one more level. With 4 bits, it pays to
// try a few places for it there, and to keep the scale with the least squared error.
inline float best_scale(const float* weights, int bits) {
  float largest = 0, not_finite = 0;
  for (int k = 0; k < kGroup; ++k) {
    largest = std::abs(weights[k]) > std::abs(largest) ? weights[k] : largest;
  }
  for (int k = 0; k < kGroup; k += kLanes) not_finite += sum_of(widen(weights + k) * 0);
  if (bits == 8 || !std::isnormal(largest / 128)) return largest / -128 + not_finite;
  float best = 0, most_kept = -1;
  for (const float place : {-7.0f, -7.5f, -8.0f, -8.5f}) {
    Floats products = {}, squares = {};
    FORGE_UNROLL for (int k = 0; k < kGroup; k += kLanes) {
      const Floats share = widen(weights + k) * (1 / largest), level = levels(share * place, 8);
      products += level * share, squares += level * level;
    }
    const float product = sum_of(products), scale = product / sum_of(squares);
    if (scale * product > most_kept) best = scale, most_kept = scale * product;
  }
  return best * largest + not_finite;
}

inline c10::BFloat16 quantize_group(const float* weights, int bits, uint8_t* to) {
  const c10::BFloat16 scale = best_scale(weights, bits);
  const float inverse = std::isnormal(float(scale)) ? 1 / float(scale) : 0, zero = 1 << (bits - 1);
  int32_t codes[kGroup];
  FORGE_UNROLL for (int k = 0; k < kGroup; k += kLanes) {
    store(codes + k, __builtin_convertvector(levels(widen(weights + k) * inverse, zero) + zero, Ints));
  }
  for (int k = 0; bits == 8 && k < kGroup; ++k) to[k] = codes[k];
  for (int k = 0; bits == 4 && k < kGroup / 2; ++k) to[k] = codes[2 * k] | codes[2 * k + 1] << 4;
  return scale;
}

}  // namespace forge::quantized
