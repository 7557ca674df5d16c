// exp() of a vector, to a few units of the last place. Results below 2^-126 become zero, and
// those above 2^127 become infinite.
#pragma once

#include "forge/vectors.h"

namespace forge {

FORGE_INLINE Floats exp(Floats x) {
  // x = n * log(2) + rest. Adding 1.5 * 2^23 rounds n, and leaves it in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats rest = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  Floats series = rest * (1.0f / 5040) + 1.0f / 720;
  FORGE_UNROLL for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  const Floats power = (Floats)(((Bits)shifted + 127) << 23);
  return x < -87.33f ? Floats{} : x > 88.03f ? Floats{} + __builtin_inff() : series * power;
}

}  // namespace forge
