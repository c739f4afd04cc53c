// Routing. A thread takes one token at a time:
//
//   logits --score, bias--> keys --mask the losing groups--> keys --take the best, k times--> ids
//   logits[ids] --score--> weights
#include "core/routing.h"
#include "cpu/simd/math.h"
#include "cpu/simd/row.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr uint32_t kTaken = 0;

// Marks the first of the largest keys as taken and returns its index. `size` is whole vectors.
int32_t take_best(uint32_t* keys, int64_t size) {
  Words best = {};
  Words where = {};
  for (int64_t first = 0; first < size; first += kLanes) {
    const auto next = load<Words>(keys + first);
    where = best < next ? broadcast(static_cast<uint32_t>(first)) : where;
    best = kLargest(best, next);
  }
  const Words index = fold(best == fold(best, kLargest) ? where + lane_numbers() : ~Words{}, kSmallest);

  // The next search would stall on a store narrower than its loads.
  const uint32_t first = index[0] / kLanes * kLanes;
  store(keys + first, lane_numbers() + first == index ? broadcast(kTaken) : load<Words>(keys + first));
  return static_cast<int32_t>(index[0]);
}

class TokenRouter {
 public:
  static int64_t scratch_words(const Route& route) {
    return 2 * round_up(route.logits.columns, kLanes) + round_up(int64_t{route.groups}, kLanes);
  }

  TokenRouter(const Route& route, int64_t token, const Scratch& scratch)
      : route_(route),
        token_(token),
        experts_(route.logits.columns),
        padded_(round_up(experts_, kLanes)),
        logits_(scratch.mine<float>()),
        keys_(scratch.mine<uint32_t>() + padded_),
        group_keys_(keys_ + padded_),
        ids_(route.ids + token * (route.top_k + route.shared)),
        weights_(route.weights + token * (route.top_k + route.shared)) {}

  void run() {
    convert(Row(route_.logits, token_), Row(logits_, padded_));
    for (int64_t i = experts_; i < padded_; ++i) logits_[i] = quiet_nan();
    if (route_.score == Score::kSoftmax) prepare_softmax();

    if (route_.given_ids) {
      for (int32_t j = 0; j < route_.top_k; ++j) ids_[j] = static_cast<int32_t>(route_.given_ids.int_at(token_, j));
    } else {
      make_keys();
      if (route_.groups > 1) mask_losing_groups();
      for (int32_t j = 0; j < route_.top_k; ++j) ids_[j] = take_best(keys_, padded_);
    }
    weigh_choices();
    append_shared();
  }

 private:
  void prepare_softmax() {
    Floats largest = broadcast(-infinity());
    for (int64_t i = 0; i < padded_; i += kLanes) largest = kLargest(largest, load<Floats>(logits_ + i));
    largest_ = fold(largest, kLargest)[0];
    if (!needs_softmax_sum(route_)) return;

    Floats sums = {};
    for (int64_t i = 0; i < padded_; i += kLanes) {
      const Floats terms = softmax_term(Real(load<Floats>(logits_ + i)), largest_)[0];
      sums += terms == terms ? terms : Floats{};
    }
    const float sum = fold(sums, kSum)[0];
    inverse_sum_ = sum == 0 ? 0.F : 1 / sum;
  }

  [[nodiscard]] Floats scores(Floats logits) const {
    if (route_.score == Score::kSoftmax) return softmax_term(Real(logits), largest_)[0] * inverse_sum_;
    if (route_.score == Score::kSigmoid) return sigmoid(Real(logits))[0];
    for (int lane = 0; lane < kLanes; ++lane) logits[lane] = score_of(route_.score, logits[lane], 0, 0);
    return logits;
  }

  void make_keys() {
    for (int64_t first = 0; first < padded_; first += kLanes) {
      auto values = load<Floats>(logits_ + first);
      if (!chooses_by_logit(route_)) values = scores(values);
      if (route_.bias) values += Row(route_.bias, 0).get(first);
      store(keys_ + first, rank_key<Words, Ints>(values));
    }
    for (int64_t i = experts_; i < padded_; ++i) keys_[i] = kTaken;
  }

  [[nodiscard]] uint32_t group_key(const uint32_t* keys, int64_t size) const {
    uint32_t best = kTaken;
    uint32_t second = kTaken;
    for (int64_t i = 0; i < size; ++i) {
      second = kLargest(second, kSmallest(best, keys[i]));
      best = kLargest(best, keys[i]);
    }
    return route_.group_top == 1 ? best : rank_key(key_value(best) + key_value(second));
  }

  void mask_losing_groups() {
    const int64_t size = experts_ / route_.groups;
    const int64_t padded_groups = round_up(int64_t{route_.groups}, kLanes);
    for (int64_t group = 0; group < padded_groups; ++group) {
      group_keys_[group] = group < route_.groups ? group_key(keys_ + group * size, size) : kTaken;
    }
    for (int32_t i = 0; i < route_.top_groups; ++i) take_best(group_keys_, padded_groups);
    for (int64_t group = 0; group < route_.groups; ++group) {
      if (group_keys_[group] == kTaken) continue;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) keys_[group * size + i] = rank_key(-infinity());
    }
  }

  // Also drops the winner from the later rounds.
  float sparsemixer_score(int32_t id) {
    const float winner = route_.logits.at(token_, id);
    float sum = 0;
    for (int64_t i = 0; i < experts_; ++i) sum += sparsemixer_term(logits_[i], winner, route_.jitter);
    logits_[id] = quiet_nan();
    return sum == 0 ? 0.F : 1 / sum;
  }

  float chosen_score(int32_t id) {
    if (route_.score == Score::kSparsemixer) return sparsemixer_score(id);
    return score_of(route_.score, logits_[id], largest_, inverse_sum_);
  }

  void weigh_choices() {
    float sum = 0;
    for (int32_t j = 0; j < route_.top_k; ++j) {
      weights_[j] = ids_[j] < 0 ? 0.F : chosen_score(ids_[j]);
      sum += weights_[j];
    }
    for (int32_t j = 0; j < route_.top_k; ++j) {
      if (ids_[j] >= 0) weights_[j] = routing_weight(route_, ids_[j], weights_[j], sum);
    }
  }

  void append_shared() {
    for (int32_t j = 0; j < route_.shared; ++j) {
      ids_[route_.top_k + j] = static_cast<int32_t>(experts_) + j;
      weights_[route_.top_k + j] = route_.shared_weights ? route_.shared_weights.at(token_, j) : 1.F;
    }
  }

  const Route& route_;
  int64_t token_;
  int64_t experts_;
  int64_t padded_;
  float* logits_;  // padded with NaN
  uint32_t* keys_;
  uint32_t* group_keys_;
  int32_t* ids_;
  float* weights_;
  float largest_ = 0;
  float inverse_sum_ = 1;
};

}  // namespace

void route(Run& run, const Route& step) {
  const Scratch scratch = take_scratch(run, 4 * TokenRouter::scratch_words(step));
  if (scratch.dry()) return;
  parallel_for(step.logits.rows, step.logits.columns * (step.top_k + 1),
               [&](int64_t token) { TokenRouter(step, token, scratch).run(); });
}

}  // namespace moesaic::cpu::MOESAIC_ISA
