// Sums of products of bytes: four weights from 0 to 15, and four signed inputs, in each lane.
#pragma once

#include "forge/vectors.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace forge {

// Takes at most eight `add`s, since x86 keeps two sums of 16 bits in a lane: 8 * 2 * 15 * 127 fits.
struct Dots {
#ifdef __aarch64__
  Ints sums = {};

  FORGE_INLINE void add(Bits weights, Bits inputs) {
    sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
  }
  FORGE_INLINE Floats total() const { return __builtin_convertvector(sums, Floats); }
#elif FORGE_LANES == 8
  __m256i sums = {};

  FORGE_INLINE void add(Bits weights, Bits inputs) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    asm("" : "+x"(sums));  // or GCC puts off the additions, and runs out of registers
  }
  FORGE_INLINE Floats total() const {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
  }
#else
#error "These products are written for AVX2 and for Arm."
#endif
};

}  // namespace forge
