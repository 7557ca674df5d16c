// Sums of products of bytes. Each lane has four unsigned weights of one output, and four inputs.
//
// A sum starts at minus the format's zero times the inputs, so the weights count as signed.
#pragma once

#include "forge/vectors.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace forge::quantized {

#if defined(__aarch64__) || defined(__AVX512VNNI__)

struct ByteDots {
  static constexpr int kLargest = 127, kSumsInLane = 1;
  static constexpr bool kLimitsPairs = false;
  Bits sums;

  FORGE_INLINE void add(Bits weights, Bits inputs) {
#ifdef __aarch64__
    sums = (Bits)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
    sums = (Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#endif
  }
  FORGE_INLINE Floats total() const { return __builtin_convertvector((Ints)sums, Floats); }
};

using DotsFor8Bits = ByteDots;

#else

using Register = long long __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));

// A lane has two sums of 16 bits. They may wrap on the way, since the end fits: 16 * 12 * 127.
struct ByteDots {
  static constexpr int kLargest = 127, kSumsInLane = 2;
  static constexpr bool kLimitsPairs = false;
  Bits sums;

  FORGE_INLINE void add(Bits weights, Bits inputs) {
    sums = (Bits)((Words)sums + (Words)FORGE_X86(maddubs_epi16)((Register)weights, (Register)inputs));
    asm("" : "+v"(sums));  // or GCC puts off the additions, and runs out of registers
  }
  FORGE_INLINE Floats total() const {
    const Ints whole = (Ints)FORGE_X86(madd_epi16)((Register)sums, (Register)(Words{} + 1));
    return __builtin_convertvector(whole, Floats);
  }
};

// The instruction adds two products in 16 bits, and cuts a sum that is too large. So the scale of
// the inputs also keeps the sum of each pair in range, and then 255 * 127 fits.
struct DotsFor8Bits {
  static constexpr int kLargest = 126, kSumsInLane = 1;
  static constexpr bool kLimitsPairs = true;
  Bits sums;

  FORGE_INLINE void add(Bits weights, Bits inputs) {
    const Register pairs = FORGE_X86(maddubs_epi16)((Register)weights, (Register)inputs);
    sums += (Bits)FORGE_X86(madd_epi16)(pairs, (Register)(Words{} + 1));
    asm("" : "+v"(sums));
  }
  FORGE_INLINE Floats total() const { return __builtin_convertvector((Ints)sums, Floats); }
};

#endif

}  // namespace forge::quantized
