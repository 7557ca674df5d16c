// How each format's weights are unpacked. All else is shared.
//
// The weights lie in panels of kPanel outputs. A row of a panel has one word for each output, with
// the next inputs in it from the lowest bits on, as checkpoints pack them.
//
// `piece` gives the weights for one step of a sum: unsigned numbers, kZero above their values.
// `input` says which input belongs to each of these numbers, in the order that they come.
#pragma once

#include "dots.h"

namespace forge::quantized {

constexpr int kPanel = 32;
constexpr int kVectors = kPanel / kLanes;

struct Int4 {
  using Dots = ByteDots;
  static constexpr int kBits = 4, kZero = 8, kBlock = 32;

  static constexpr int input(int at) { return at / 8 * 8 + at % 4 * 2 + at / 4 % 2; }
  FORGE_INLINE static Bits piece(const uint32_t* words, int step) {
    return load_as<Bits>(words + step / 2 * kPanel) >> step % 2 * 4 & 0x0f0f0f0f;
  }
};

// E2M1, as in MXFP4 and NVFP4. Its values are doubled here, which makes them whole numbers.
struct Fp4 : Int4 {
  static constexpr int kZero = 12, kBlock = 16;

  FORGE_INLINE static Bits piece(const uint32_t* words, int step) {
    constexpr uint32_t kTable[4] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
    Bits table;
    FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = kTable[lane % 4];
#ifdef __aarch64__
    return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)Int4::piece(words, step));
#else
    using Bytes = long long __attribute__((vector_size(4 * kLanes)));
    return (Bits)FORGE_X86(shuffle_epi8)((Bytes)table, (Bytes)Int4::piece(words, step));
#endif
  }
};

// Stored with 128 added.
struct Int8 {
  using Dots = DotsFor8Bits;
  static constexpr int kBits = 8, kBlock = 32;
#ifdef __aarch64__  // its product takes signed weights
  static constexpr int kZero = 0;
#else
  static constexpr int kZero = 128;
#endif

  static constexpr int input(int at) { return at; }
  FORGE_INLINE static Bits piece(const uint32_t* words, int step) {
    return load_as<Bits>(words + step * kPanel) ^ (kZero ? 0 : 0x80808080);
  }
};

// E4M3. No integer holds its range. A row of its panel has one byte for each output.
struct Fp8 {
  static constexpr int kBits = 8, kBlock = 32;
};

// The weights of one input in a block, as floats. `words` is the block, and `v` one of kVectors.
template <typename Format>
FORGE_INLINE Floats unpack(const uint32_t* words, int v, int input) {
  if constexpr (std::is_same_v<Format, Fp8>) {
    // In these places of a float16, the bits mean 1/256 of the value, subnormal or not.
    const Shorts bytes = extend((const int8_t*)words + input * kPanel + v * kLanes);
    const Shorts halves = bytes << 7 & 0xbf80;
    return widen((const c10::Half*)&halves);
  } else if constexpr (std::is_same_v<Format, Int8>) {
    const Bits four = load_as<Bits>(words + input / 4 * kPanel + v * kLanes);
    return __builtin_convertvector((Ints)(four >> input % 4 * 8 & 0xff), Floats);
  } else {
    const Bits four = Format::piece(words + v * kLanes, input / 8 * 2 + input % 2);
    return __builtin_convertvector((Ints)(four >> input % 8 / 2 * 8 & 0xff), Floats);
  }
}

// What `unpack` gives for a weight of 0, and what a step of 1 in it means.
template <typename Format>
constexpr float kUnpackedZero = std::is_same_v<Format, Fp4> ? 12 : 1 << (Format::kBits - 1);
template <typename Format>
constexpr float kUnit = std::is_same_v<Format, Fp4> ? 0.5 : std::is_same_v<Format, Fp8> ? 256 : 1;

}  // namespace forge::quantized
