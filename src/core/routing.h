// The routing rules, for every back end. A back end adds only the search for the largest keys.
#pragma once

#include "core/math.h"
#include "core/steps.h"

namespace moesaic {

// An integer that orders as `value` does, with NaN below -inf and -0 equal to 0. No value has the
// key 0, which is free to mark an expert as taken.
template <class Key = uint32_t, class SignedKey = int32_t, class V>
MOESAIC_INLINE Key rank_key(V value) {
  const auto bits = bit_cast<Key>(value + 0.F);
  return value != value ? Key{} + 1U : bits ^ (bit_cast<Key>(bit_cast<SignedKey>(bits) >> 31) | 0x80000000U);
}

MOESAIC_INLINE float key_value(uint32_t key) { return bit_cast<float>(key >> 31 != 0 ? key ^ 0x80000000U : ~key); }

// Every score rises with its logit but can saturate, so the choice is made on logits where it can be.
MOESAIC_INLINE bool chooses_by_logit(const Route& route) { return !route.bias && route.group_top == 1; }

// Whether a softmax's sum over all experts matters. Renormalising without an epsilon cancels it.
MOESAIC_INLINE bool needs_softmax_sum(const Route& route) {
  return route.score == Score::kSoftmax && !(chooses_by_logit(route) && route.renormalize && route.eps == 0);
}

// `largest` is the largest logit that is not NaN. A softmax's score is this term over the sum of all
// the terms that are not NaN.
template <class V>
MOESAIC_INLINE V softmax_term(V logit, float largest) {
  return Math<V>::exp(logit - V(largest == -infinity() ? 0.F : largest));
}

// The score of every rule but sparsemixer. Only a softmax reads `largest` and `inverse_sum`.
MOESAIC_INLINE float score_of(Score score, float logit, float largest, float inverse_sum) {
  if (score == Score::kSoftmax) return softmax_term(logit, largest) * inverse_sum;
  if (score == Score::kSigmoid) return sigmoid(logit);
  return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

// Sparsemixer scores the winner of a round as 1 over the sum of this term for the experts that were
// still to be had in that round.
MOESAIC_INLINE float sparsemixer_term(float logit, float winner, float jitter) {
  const bool close = winner - logit <= 2 * jitter * fmaxf(fabsf(logit), winner);
  return winner != winner ? winner : close ? Math<float>::exp(logit - winner) : 0.F;
}

// `sum` is the sum of the token's chosen scores.
MOESAIC_INLINE float routing_weight(const Route& route, int32_t id, float score, float sum) {
  const float divisor = route.renormalize ? sum + route.eps : 1.F;
  const float weight = route.scale * (divisor == 0 ? 0.F : score / divisor);
  return route.expert_scale ? weight * route.expert_scale.at(0, id) : weight;
}

}  // namespace moesaic
