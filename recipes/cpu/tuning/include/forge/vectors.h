// Vectors of floats in GCC's own notation, so that one kernel serves AVX2, AVX-512 and NEON.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define FORGE_INLINE [[gnu::always_inline]] inline
#define FORGE_INLINED __attribute__((always_inline))  // for a lambda
#define FORGE_UNROLL _Pragma("GCC unroll 32")

// A test may set another width, to run on AVX2 the code that AVX-512 gets.
#ifndef FORGE_LANES
#if defined(__AVX512F__)
#define FORGE_LANES 16
#elif defined(__AVX2__)
#define FORGE_LANES 8
#else
#define FORGE_LANES 4
#endif
#endif

#if FORGE_LANES == 16
#define FORGE_X86(name) _mm512_##name
#else
#define FORGE_X86(name) _mm256_##name
#endif

namespace forge {

constexpr int kLanes = FORGE_LANES;
constexpr int kRegisters = kLanes == 8 ? 16 : 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Halves = _Float16 __attribute__((vector_size(2 * kLanes)));

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Vector>
FORGE_INLINE Vector load_as(const void* from) {
  Vector loaded;
  std::memcpy(&loaded, from, sizeof loaded);
  return loaded;
}

template <typename Vector>
FORGE_INLINE void store(void* to, Vector stored) {
  std::memcpy(to, &stored, sizeof stored);
}

FORGE_INLINE Floats widen(const float* from) { return load_as<Floats>(from); }

FORGE_INLINE Floats widen(const c10::BFloat16* from) {
#if FORGE_LANES == 8  // GCC would convert the two halves apart
  return (Floats)((Bits)_mm256_cvtepu16_epi32(load_as<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(load_as<Shorts>(from), Bits) << 16);
#endif
}

FORGE_INLINE Floats widen(const c10::Half* from) {
#if FORGE_LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif FORGE_LANES == 8
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#else
  return __builtin_convertvector(load_as<Halves>(from), Floats);
#endif
}

FORGE_INLINE Shorts extend(const int8_t* from) {
#if FORGE_LANES == 8
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
#elif FORGE_LANES == 16
  return (Shorts)_mm256_cvtepi8_epi16(load_as<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load_as<Bytes>(from), Shorts);
#endif
}

// Reads only `count` values. The other lanes are zero.
template <typename Number>
FORGE_INLINE Floats widen(const Number* from, int64_t count) {
  if (count >= kLanes) return widen(from);
  Number padded[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) padded[i] = from[i];
  return widen(padded);
}

// The upper 16 bits of each lane are the nearest bfloat16.
template <typename Unsigned, typename Vector>
FORGE_INLINE Unsigned round_to_bfloat16(Vector values) {
  const Unsigned bits = (Unsigned)values;
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

FORGE_INLINE void narrow(float* to, Floats values) { store(to, values); }

FORGE_INLINE void narrow(c10::BFloat16* to, Floats values) {
  store(to, __builtin_convertvector(round_to_bfloat16<Bits>(values) >> 16, Shorts));
}

FORGE_INLINE void narrow(c10::Half* to, Floats values) {
#if FORGE_LANES == 16 && defined(__AVX512F__)
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif FORGE_LANES == 8
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  store(to, __builtin_convertvector(values, Halves));
#endif
}

// Writes only `count` values.
template <typename Number>
FORGE_INLINE void narrow(Number* to, Floats values, int64_t count) {
  if (count >= kLanes) return narrow(to, values);
  Number all[kLanes];
  narrow(all, values);
  for (int64_t i = 0; i < count; ++i) to[i] = all[i];
}

// Calls `function` with `count`, from 1 to Most, as a constant of the compiler.
template <int Most, typename Function>
FORGE_INLINE void with_constant(int count, Function function) {
  if (count == Most) return function(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, function);
}

}  // namespace forge
