// The weights of kPanel outputs. Each means (value - zero) * scale.
#pragma once

#include "formats.h"

namespace forge::quantized {

// An array in one of the three types of floats. Which one is no template parameter, since the
// kernels would take three times as long to compile.
struct Numbers {
  enum Type { kFloat32, kBFloat16, kFloat16 } type;
  void* first;

  template <typename Function>
  FORGE_INLINE auto at(int64_t index, Function function) const {
    if (type == kBFloat16) return function(static_cast<c10::BFloat16*>(first) + index);
    if (type == kFloat16) return function(static_cast<c10::Half*>(first) + index);
    return function(static_cast<float*>(first) + index);
  }
  FORGE_INLINE Numbers from(int64_t index) const {
    return {type, static_cast<char*>(first) + index * (type == kFloat32 ? 4 : 2)};
  }
};

struct Panel {
  const uint32_t* words;
  Numbers scales;       // [group][kPanel]
  const int8_t* zeros;  // the same, or none
  int64_t inputs;       // the words are padded to a multiple of 32
  int64_t group;        // inputs that share a scale; the last group may have fewer

  FORGE_INLINE void read_scales(int64_t index, Floats* to) const {
    const Numbers row = scales.from(index * kPanel);
    __builtin_prefetch(static_cast<char*>(row.first) + 512);
    row.at(0, [&](auto* first) FORGE_INLINED {
      FORGE_UNROLL for (int v = 0; v < kVectors; ++v) to[v] = widen(first + v * kLanes);
    });
  }

  FORGE_INLINE Floats read_zeros(int64_t index, int v) const {
    using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector((Signed)extend(zeros + index * kPanel + v * kLanes), Floats);
  }
};

template <typename Format>
constexpr int kWordsInBlock = Format::kBlock * Format::kBits / 32 * kPanel;

template <typename Format>
FORGE_INLINE void prefetch_after(const uint32_t* block) {
  FORGE_UNROLL for (int i = 0; i < kWordsInBlock<Format>; i += 16) {
    __builtin_prefetch(block + 1024 + i);
  }
}

}  // namespace forge::quantized
