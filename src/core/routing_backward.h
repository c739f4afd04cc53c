// The gradients of routing weights and of logits, for every back end.
//
// Each function is called alike by all the members of a Team: one CPU thread, or the lanes of a warp.
//
//   int rank(), size()              which member this is, and of how many
//   float sum(float), max(float)    of all members' values, for every member
//   void sync()                     makes each member's stores visible to the others
//   float dot(a, i, b, j)           of row i of Matrix a and row j of Matrix b, for every member
#pragma once

#include "core/backward_steps.h"
#include "core/routing.h"

namespace moesaic {

// What SlotDots stores for one slot.
template <class Team>
MOESAIC_INLINE float slot_dot(const Team& team, const SlotDots& step, int64_t token, int64_t choice) {
  const int64_t row = step.row_map.int_at(token, choice);
  if (row == kNoRow) return 0;
  if (row == kIdentityRow && step.identity) return team.dot(step.tokens, token, step.identity, token);
  if (row < 0 || row >= step.row_count) return quiet_nan();
  float sum = step.addends != nullptr ? step.addends[row] : 0.F;
  if (step.rows) sum += team.dot(step.tokens, token, step.rows, row);
  if (step.biases) sum += team.dot(step.tokens, token, step.biases, step.ids.int_at(token, choice) - step.first_expert);
  return sum;
}

// One token of a RouteBackward. With s the chosen scores, D their sum plus eps, and r = scale *
// expert_scale * d_weights, the gradient of score j is (r[j] - <r, s> / D) / D, or r[j] without
// renormalising. Each member then applies the chain rule to its share of the logits.
class TokenRouting {
 public:
  MOESAIC_INLINE TokenRouting(const RouteBackward& step, int64_t token)
      : step_(step), route_(step.route), token_(token), scores_(step.scores + token * step.route.top_k) {}

  template <class Team>
  MOESAIC_INLINE void differentiate(const Team& team) {
    if (route_.score == Score::kSoftmax) normalize_softmax(team);
    store_scores(team);
    team.sync();

    float sum = 0;
    float weighted_sum = 0;
    for (int32_t choice = 0; choice < route_.top_k; ++choice) {
      sum += scores_[choice];
      weighted_sum += incoming(choice) * scores_[choice];
    }
    divisor_ = route_.renormalize ? sum + route_.eps : 1.F;
    mean_ = route_.renormalize ? weighted_sum / divisor_ : 0.F;
    // The sum of each score times its gradient, in a form that does not cancel.
    const float through_softmax_sum = route_.renormalize ? mean_ * (route_.eps / divisor_) : weighted_sum;

    for (int64_t expert = team.rank(); expert < route_.logits.columns; expert += team.size()) {
      float gradient = route_.score == Score::kSparsemixer ? through_rounds(expert) : through_own_score(expert);
      if (route_.score == Score::kSoftmax && through_softmax_sum != 0) {
        const float score = score_at(expert);
        if (score == score) gradient -= score * through_softmax_sum;
      }
      step_.d_logits.set(token_, expert, divisor_ == 0 ? 0.F : gradient);
    }
  }

 private:
  [[nodiscard]] MOESAIC_INLINE float logit(int64_t expert) const { return route_.logits.at(token_, expert); }
  [[nodiscard]] MOESAIC_INLINE int64_t id(int32_t choice) const { return route_.given_ids.int_at(token_, choice); }
  [[nodiscard]] MOESAIC_INLINE bool is_expert(int64_t id) const { return id >= 0 && id < route_.logits.columns; }
  [[nodiscard]] MOESAIC_INLINE float score_at(int64_t expert) const {
    return score_of(route_.score, logit(expert), largest_, inverse_sum_);
  }
  [[nodiscard]] MOESAIC_INLINE float incoming(int32_t choice) const {
    if (!is_expert(id(choice))) return 0;
    const float factor = route_.expert_scale ? route_.expert_scale.at(0, id(choice)) : 1.F;
    return route_.scale * factor * step_.d_weights.at(token_, choice);
  }
  // The gradient that a choice's score passes on through `slope`. Dividing the slope first keeps tiny
  // scores from overflowing.
  [[nodiscard]] MOESAIC_INLINE float chain(int32_t choice, float slope) const {
    return (incoming(choice) - mean_) * (slope / divisor_);
  }

  template <class Team>
  MOESAIC_INLINE void normalize_softmax(const Team& team) {
    float largest = -infinity();
    for (int64_t expert = team.rank(); expert < route_.logits.columns; expert += team.size()) {
      if (logit(expert) > largest) largest = logit(expert);
    }
    largest_ = team.max(largest);
    if (route_.renormalize && route_.eps == 0) return;  // the sum cancels
    float sum = 0;
    for (int64_t expert = team.rank(); expert < route_.logits.columns; expert += team.size()) {
      const float term = softmax_term(logit(expert), largest_);
      if (term == term) sum += term;
    }
    sum = team.sum(sum);
    inverse_sum_ = sum == 0 ? 0.F : 1 / sum;
  }

  template <class Team>
  MOESAIC_INLINE void store_scores(const Team& team) const {
    for (int32_t choice = team.rank(); choice < route_.top_k; choice += team.size()) {
      if (!is_expert(id(choice))) {
        scores_[choice] = id(choice) == -1 ? 0.F : quiet_nan();
      } else {
        scores_[choice] = route_.score == Score::kSparsemixer ? round_score(choice) : score_at(id(choice));
      }
    }
  }

  [[nodiscard]] MOESAIC_INLINE float through_own_score(int64_t expert) const {
    float gradient = 0;
    for (int32_t choice = 0; choice < route_.top_k; ++choice) {
      if (id(choice) != expert) continue;
      const float score = scores_[choice];
      float slope = score;
      if (route_.score == Score::kSigmoid) slope = score * sigmoid(-logit(expert));
      if (route_.score == Score::kSqrtSoftplus && score != 0) slope = sigmoid(logit(expert)) / (2 * score);
      gradient += chain(choice, slope);
    }
    return gradient;
  }

  // Each round of sparsemixer is a softmax over the experts close to its winner.
  [[nodiscard]] MOESAIC_INLINE float round_term(int32_t round, int64_t expert) const {
    return is_expert(id(round)) ? sparsemixer_term(logit(expert), logit(id(round)), route_.jitter) : 0.F;
  }
  [[nodiscard]] MOESAIC_INLINE float round_score(int32_t round) const {
    float sum = 0;
    for (int64_t expert = 0; expert < route_.logits.columns; ++expert) {
      bool taken = false;
      for (int32_t earlier = 0; earlier < round; ++earlier) taken = taken || id(earlier) == expert;
      if (!taken) sum += round_term(round, expert);
    }
    return 1 / sum;
  }
  [[nodiscard]] MOESAIC_INLINE float through_rounds(int64_t expert) const {
    float gradient = 0;
    for (int32_t round = 0; round < route_.top_k; ++round) {
      const bool wins = id(round) == expert;
      gradient += chain(round, scores_[round] * ((wins ? 1.F : 0.F) - scores_[round] * round_term(round, expert)));
      if (wins) break;
    }
    return gradient;
  }

  const RouteBackward& step_;
  const Route& route_;
  int64_t token_;
  float* scores_;
  float largest_ = 0;
  float inverse_sum_ = 1;
  float divisor_ = 1;
  float mean_ = 0;
};

template <class Team>
MOESAIC_INLINE void route_backward_token(const Team& team, const RouteBackward& step, int64_t token) {
  TokenRouting(step, token).differentiate(team);
}

}  // namespace moesaic
