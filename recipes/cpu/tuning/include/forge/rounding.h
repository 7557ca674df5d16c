// Changes a vector of floats so that the upper 16 bits of each are the nearest bfloat16.
#pragma once

#include "forge/vectors.h"

#define FORGE_ROUNDED(values) forge::rounded(values)

namespace forge {

FORGE_INLINE __m256 rounded(__m256 values) { return (__m256)round_to_bfloat16<__v8su>(values); }

#ifdef __AVX512F__
FORGE_INLINE __m512 rounded(__m512 values) { return (__m512)round_to_bfloat16<__v16su>(values); }
#endif

}  // namespace forge
