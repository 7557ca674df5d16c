// Passes over the tokens that cannot win. vLLM's own code judges the others, so a seed gives the
// same token as it does there.
#pragma once

#include "forge/vectors.h"

namespace cpu_sampling {

FORGE_INLINE bool any_above(forge::Floats values, float limit) {
#if FORGE_LANES == 16
  return _mm512_cmp_ps_mask(values, forge::Floats{} + limit, _CMP_GT_OQ);
#else
  return _mm256_movemask_ps((forge::Floats)(values > limit));
#endif
}

// Calls `judge` for each vector of tokens in which one may have a score above the best so far.
template <typename Score, typename Bound, typename Judge>
void best_within(int64_t begin, int64_t end, Score& best, int64_t& index, Bound bound, Judge judge) {
  using namespace forge;
  best = -std::numeric_limits<Score>::infinity(), index = begin;
  for (int64_t first = begin; first < end; first += kLanes) {
    if (first + kLanes <= end && !any_above(bound(first), best)) continue;
    Score score;
    int64_t at;
    judge(first, std::min(first + kLanes, end), score, at);
    if (score > best) best = score, index = at;
  }
}

template <typename Number>
void skipping_greedy_argmax(const Number* logits, int64_t begin, int64_t end, float& best,
                            int64_t& index) {
  best_within(
      begin, end, best, index, [&](int64_t first) { return forge::widen(logits + first); },
      [&](auto&&... part) { scalar_greedy_argmax(logits, part...); });
}

// The noise for a uniform number u is below -log(u). The exponent of u gives a bound for that.
FORGE_INLINE forge::Floats most_noise(uint32_t prefix, uint32_t first_token) {
  using namespace forge;
  Bits key;
  FORGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) key[lane] = lane;
  key = (key + first_token) * 0xcc9e2d51;  // MurmurHash3, as in common.h
  Bits hash = prefix ^ (key << 15 | key >> 17) * 0x1b873593;
  hash = ((hash << 13 | hash >> 19) * 5 + 0xe6546b64) ^ 16;
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  const Floats uniform = __builtin_convertvector((Ints)((hash ^ hash >> 16) >> 8), Floats) * 0x1p-24f;
  return __builtin_convertvector(127 - ((Ints)uniform >> 23), Floats) * 0.6932f + 0.01f;
}

template <typename Number, typename Score, bool AppliesTemperature>
void skipping_gumbel_argmax(const Number* logits, int64_t begin, int64_t end, int64_t seed,
                            int64_t position, float temperature, Score& best, int64_t& index) {
  const auto judge = [&](int64_t first, int64_t last, Score& score, int64_t& at) {
    scalar_gumbel_argmax<Number, Score, AppliesTemperature>(logits, first, last, seed, position,
                                                            temperature, score, at);
  };
  if (!std::is_same_v<Score, float>) return judge(begin, end, best, index);  // it has other noise
  const uint32_t prefix = murmur3_hash32_prefix(seed, position, 0);
  const auto bound = [&](int64_t first) {
    const forge::Floats values = forge::widen(logits + first);
    return (AppliesTemperature ? values / temperature : values) + most_noise(prefix, first);
  };
  best_within(begin, end, best, index, bound, judge);
}

}  // namespace cpu_sampling
