// One warp routes one token, for the route kernel and for kernels that fuse it.
//
//   logits --score, bias--> keys --mask the groups that lose--> k rounds of "the largest key below the last" -->
//   weights
//
// A round changes no key, so it costs one instruction per key and one warp reduction. There are two versions:
// route_in_registers() for the usual sizes, and route_by_rereading(), which keeps nothing and so has no limits.
// Sums use __fadd_rn, which is never fused with a product, so every kernel that inlines this gets the same bits.
#pragma once

#include "core/routing.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace moesaic::cuda {
namespace routing {

inline constexpr uint32_t kMaskedKey = 0x007fffffU;  // rank_key(-inf)

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, lanes));
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  return key_value(__reduce_max_sync(kAllLanes, rank_key(value)));
}

// Each group of experts goes to a team of 2^team_bits lanes, which take runs of its members in turn.
struct Teams {
  static constexpr int kRun = 4;

  int team_bits = 5;
  int group_size;

  MOESAIC_INLINE explicit Teams(const Route& route) : group_size(static_cast<int>(route.logits.columns)) {
    if (route.groups == 1) return;
    group_size = static_cast<int>(static_cast<unsigned>(group_size) / static_cast<unsigned>(route.groups));
    const int groups = route.groups;
    team_bits = groups > 16 ? 0 : groups > 8 ? 1 : groups > 4 ? 2 : groups > 2 ? 3 : 4;
  }

  [[nodiscard]] MOESAIC_INLINE int size() const { return 1 << team_bits; }
  [[nodiscard]] MOESAIC_INLINE int team_of(int lane) const { return lane >> team_bits; }
  [[nodiscard]] MOESAIC_INLINE int seat_of(int lane) const { return lane & (size() - 1); }
  [[nodiscard]] MOESAIC_INLINE int members_of(int lane) const {
    const int left_over = (group_size & (spacing() - 1)) - kRun * seat_of(lane);
    return (group_size >> team_bits) / kRun * kRun + (left_over < 0 ? 0 : left_over < kRun ? left_over : kRun);
  }
  [[nodiscard]] MOESAIC_INLINE int spacing() const { return kRun << team_bits; }
  // A lane's i-th member of a group.
  [[nodiscard]] MOESAIC_INLINE int member(int group, int lane, int i) const {
    return group * group_size + seat_of(lane) * kRun + i / kRun * spacing() + i % kRun;
  }

  [[nodiscard]] MOESAIC_INLINE bool has_whole_runs(const Matrix& matrix) const {
    const auto address = reinterpret_cast<uintptr_t>(matrix.data);
    return matrix.column_stride == 1 && address % kVectorBytes == 0 && (matrix.row_stride | group_size) % kRun == 0;
  }
};

// The two largest keys of a group.
struct Leaders {
  uint32_t first = 0;
  uint32_t second = 0;

  __device__ __forceinline__ void add(uint32_t key) {
    second = max(second, min(first, key));
    first = max(first, key);
  }

  // Merges the team's leaders into the key that ranks its group.
  __device__ __forceinline__ uint32_t group_key(const Route& route, const Teams& teams) {
#pragma unroll 1
    for (int lanes = 1; lanes < teams.size(); lanes *= 2) {
      second = max(second, __shfl_xor_sync(kAllLanes, second, lanes));
      add(__shfl_xor_sync(kAllLanes, first, lanes));
    }
    return route.group_top == 1 ? first : rank_key(key_value(first) + key_value(second));
  }
};

// What turns one token's logits into scores and keys.
struct Scoring {
  float largest = 0;
  float inverse_sum = 1;

  // A term for normalise(); NaN counts as 0.
  [[nodiscard]] __device__ __forceinline__ float term(float logit) const {
    return fmaxf(softmax_term(logit, largest), 0.F);
  }
  __device__ __forceinline__ void normalise(float sum_in_lane) {
    const float sum = warp_sum(sum_in_lane);
    inverse_sum = sum == 0 ? 0.F : Math<float>::reciprocal(sum);
  }
  [[nodiscard]] __device__ __forceinline__ float score(Score rule, float logit) const {
    return score_of(rule, logit, largest, inverse_sum);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t key(const Route& route, float logit, int expert) const {
    if (chooses_by_logit(route)) return rank_key(logit);
    return rank_key(__fadd_rn(score(route.score, logit), route.bias ? route.bias.at(0, expert) : 0.F));
  }
};

// Reads a lane's `count` experts, and gives each the key that it is chosen by. The keys past `count` mean nothing.
template <int kKeys>
__device__ __forceinline__ Scoring read_keys(const Route& route, const Teams& teams, int64_t token, int first,
                                             int count, bool whole_runs, uint32_t (&keys)[kKeys]) {
  const FloatBatch<kKeys> logits(route.logits, token, first, count, teams.spacing(), whole_runs);
  float values[kKeys];
  Scoring scoring;
  const auto read_logits = [&] {
    logits.get(values);
    if (!needs_softmax_sum(route)) return;
    float largest = -infinity();
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (i >= count) values[i] = -infinity();
      largest = fmaxf(largest, values[i]);
    }
    scoring.largest = warp_max(largest);
    float sum = 0;
    for (const float logit : values) sum = __fadd_rn(sum, scoring.term(logit));
    scoring.normalise(sum);
  };
  if (chooses_by_logit(route)) {
    read_logits();
  } else {
    const FloatBatch<kKeys> bias(route.bias, 0, first, route.bias ? count : 0, teams.spacing(), whole_runs);
    read_logits();
    if (route.score == Score::kSigmoid) {
      for (float& value : values) value = scoring.score(Score::kSigmoid, value);
    } else if (route.score == Score::kSoftmax) {
      for (float& value : values) value = scoring.score(Score::kSoftmax, value);
    } else {
#pragma unroll
      for (float& value : values) value = scoring.score(Score::kSqrtSoftplus, value);
    }
    float biases[kKeys];
    bias.get(biases);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) values[i] = __fadd_rn(values[i], biases[i]);
  }
#pragma unroll
  for (int i = 0; i < kKeys; ++i) keys[i] = rank_key(values[i]);
  return scoring;
}

template <int kKeys>
__device__ __forceinline__ void mask_losing_groups(const Route& route, const Teams& teams, int count,
                                                   uint32_t (&keys)[kKeys]) {
  Leaders leaders;
#pragma unroll
  for (int i = 0; i < kKeys; ++i) leaders.add(i < count ? keys[i] : 0);
  const uint32_t own = leaders.group_key(route, teams);
  const int team = teams.team_of(lane_index());
  int ahead = 0;
#pragma unroll 4
  for (int group = 0; group < route.groups; ++group) {
    // No key is 0, so taking 1 off lets an earlier group win a tie.
    ahead += __shfl_sync(kAllLanes, own, group << teams.team_bits) > own - (group < team);
  }
  if (ahead < route.top_groups) return;
  for (uint32_t& key : keys) key = kMaskedKey;
}

// The warp's largest key below `bound`, where 0 stands for no bound. Subtraction wraps those keys above all others.
template <int kKeys>
__device__ __forceinline__ uint32_t largest_below(const uint32_t (&keys)[kKeys], uint32_t bound) {
  uint32_t even = 0;
  uint32_t odd = 0;
#pragma unroll
  for (int i = 0; i < kKeys; i += 2) {
    even = max(even, keys[i] - bound);
    odd = max(odd, keys[i + 1] - bound);
  }
  return __reduce_max_sync(kAllLanes, max(even, odd)) + bound;
}

// The low bits of each key give way to the expert's id, which makes keys distinct and settles ties. Lane r keeps the
// winner of round r. Winners that agree in the remaining bits are then put in order by their whole keys, and rounds go
// on past k to gather all that agree with the k-th. Returns false, with nothing written, if those outnumber the lanes.
template <int kKeys>
__device__ __forceinline__ bool route_in_registers(const Route& route, const Teams& teams, bool whole_runs,
                                                   int64_t token, float* weights, int32_t* ids) {
  constexpr uint32_t kIdMask = kKeys * kWarpSize - 1;
  const int lane = lane_index();
  const int first = teams.member(teams.team_of(lane), lane, 0);
  const int count = teams.team_of(lane) < route.groups ? teams.members_of(lane) : 0;

  uint32_t keys[kKeys];
  Scoring scoring = read_keys(route, teams, token, first, count, whole_runs, keys);
  if (route.groups > 1) mask_losing_groups(route, teams, count, keys);
#pragma unroll
  for (int i = 0; i < kKeys; ++i) keys[i] = i < count ? (keys[i] | kIdMask) ^ (first + teams.member(0, 0, i)) : 0;

  uint32_t winner = 0;
  uint32_t last = 0;
  int found = 0;
#pragma unroll 1
  for (; found < route.top_k; ++found) {
    last = largest_below(keys, last);
    if (lane == found) winner = last;
  }
  const bool lossless = chooses_by_logit(route) && route.logits.dtype != DType::kFloat32;
  bool in_doubt = false;
  if (!lossless) {
#pragma unroll 1
    for (; found < static_cast<int>(route.logits.columns); ++found) {
      const uint32_t next = largest_below(keys, last);
      if ((next ^ last) > kIdMask) break;
      if (found == kWarpSize) return false;
      last = next;
      if (lane == found) winner = last;
    }
    const uint32_t before = __shfl_up_sync(kAllLanes, winner, 1);
    in_doubt = __any_sync(kAllLanes, lane > 0 && lane < found && (before ^ winner) <= kIdMask);
  }

  const int id = lane < found ? static_cast<int>(~winner & kIdMask) : 0;
  const float logit = route.logits.at(token, id);
  int place = lane;
  if (in_doubt) {
    const uint32_t own = (winner | kIdMask) == kMaskedKey ? kMaskedKey : scoring.key(route, logit, id);
    int ahead = 0;
#pragma unroll 4
    for (int other = 0; other < found; ++other) ahead += __shfl_sync(kAllLanes, own, other) > own - (other < lane);
    if (lane < found) place = ahead;
  }
  const bool chosen = place < route.top_k;
  if (!needs_softmax_sum(route)) scoring.largest = warp_max(chosen ? logit : -infinity());
  const float score = scoring.score(route.score, logit);
  const float sum = warp_sum(chosen ? score : 0.F);
  if (chosen) {
    ids[place] = id;
    weights[place] = routing_weight(route, id, score, sum);
  }
  return true;
}

// A key and an index as one number, which is larger for the better of two.
__device__ __forceinline__ uint64_t standing(uint32_t key, int index) {
  return uint64_t{key} << 32 | ~static_cast<uint32_t>(index);
}

// One token's experts and groups, ranked afresh from memory for every question.
struct Rereader {
  static constexpr uint64_t kNoBound = ~uint64_t{0};

  const Route& route;
  int64_t token;
  Scoring scoring;
  Teams teams;

  __device__ __forceinline__ Rereader(const Route& route, int64_t token) : route(route), token(token), teams(route) {
    if (route.score != Score::kSoftmax) return;
    float largest = -infinity();
    for_each_logit([&](float logit, int) { largest = fmaxf(largest, logit); });
    scoring.largest = warp_max(largest);
    float sum = 0;
    for_each_logit([&](float logit, int) { sum = __fadd_rn(sum, scoring.term(logit)); });
    scoring.normalise(sum);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_logit(Visit visit) const {
#pragma unroll 1
    for (int64_t e = lane_index(); e < route.logits.columns; e += kWarpSize) visit(route.logits.at(token, e), e);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_member(int group, Visit visit) const {
    const int count = group < route.groups ? teams.members_of(lane_index()) : 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int expert = teams.member(group, lane_index(), i);
      visit(scoring.key(route, route.logits.at(token, expert), expert), expert);
    }
  }

  // The best standing below `bound`: of a group if `last_kept_group` is kNoBound, and else of an expert.
  [[nodiscard]] __device__ __forceinline__ uint64_t best_below(uint64_t bound, uint64_t last_kept_group) const {
    uint64_t best = 0;
    const auto consider = [&](uint64_t candidate) { best = candidate < bound && candidate > best ? candidate : best; };
#pragma unroll 1
    for (int first_group = 0; first_group < route.groups; first_group += kWarpSize) {
      const int group = first_group + teams.team_of(lane_index());
      uint64_t group_standing = kNoBound;
      if (route.groups > 1) {
        Leaders leaders;
        for_each_member(group, [&](uint32_t key, int) { leaders.add(key); });
        group_standing = standing(leaders.group_key(route, teams), group);
      }
      if (last_kept_group != kNoBound) {
        const bool kept = group_standing >= last_kept_group;
        for_each_member(group, [&](uint32_t key, int expert) { consider(standing(kept ? key : kMaskedKey, expert)); });
      } else if (group < route.groups) {
        consider(group_standing);
      }
    }
    const uint32_t key = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32));
    return uint64_t{key} << 32 | __reduce_max_sync(kAllLanes, best >> 32 == key ? static_cast<uint32_t>(best) : 0U);
  }

  // Writes the best top_k experts.
  __device__ __forceinline__ void choose(int32_t* ids) const {
    uint64_t last_kept_group = route.groups > 1 ? kNoBound : 0;
    uint64_t last = kNoBound;
#pragma unroll 1
    for (int round = route.groups > 1 ? -route.top_groups : 0; round < route.top_k; ++round) {
      last = best_below(last, last_kept_group);
      if (round == -1) {
        last_kept_group = last;
        last = kNoBound;
      }
      if (round >= 0 && round % kWarpSize == lane_index()) ids[round] = static_cast<int32_t>(~last);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float score(int id) const {
    const float own = route.logits.at(token, id);
    if (route.score != Score::kSparsemixer) return scoring.score(route.score, own);
    float sum = 0;
#pragma unroll 1
    for (int expert = 0; expert < route.logits.columns; ++expert) {
      const float logit = route.logits.at(token, expert);
      if (standing(rank_key(logit), expert) > standing(rank_key(own), id)) continue;
      sum = __fadd_rn(sum, sparsemixer_term(logit, own, route.jitter));
    }
    return 1 / sum;
  }
};

// Each lane looks after the choices lane, lane + 32, ..., and reads back only what it wrote itself.
__device__ __forceinline__ void route_by_rereading(const Route& route, int64_t token, float* weights, int32_t* ids) {
  const Rereader reader(route, token);
  if (!route.given_ids) reader.choose(ids);
  float sum = 0;
#pragma unroll 1
  for (int choice = lane_index(); choice < route.top_k; choice += kWarpSize) {
    if (route.given_ids) {
      const int64_t id = route.given_ids.int_at(token, choice);
      ids[choice] = id >= -1 && id < route.logits.columns ? static_cast<int32_t>(id) : Route::kInvalidId;
    }
    weights[choice] = ids[choice] >= 0 ? reader.score(ids[choice]) : 0.F;
    sum = __fadd_rn(sum, weights[choice]);
  }
  sum = warp_sum(sum);
#pragma unroll 1
  for (int choice = lane_index(); choice < route.top_k; choice += kWarpSize) {
    if (ids[choice] >= 0) weights[choice] = routing_weight(route, ids[choice], weights[choice], sum);
    if (ids[choice] == Route::kInvalidId) weights[choice] = quiet_nan();
  }
}

// Plain softmax top-k among up to 256 experts gets its own copy of the code, in which the options that it lacks are
// constants. That copy is a fifth shorter and lies in one piece, which counts when it has to be fetched first.
template <int kKeys>
__device__ __forceinline__ bool route_with_keys(const Route& route, const Teams& teams, int64_t token, float* weights,
                                                int32_t* ids) {
  const bool is_plain = route.score == Score::kSoftmax && route.groups == 1 && chooses_by_logit(route);
  const bool whole_runs = teams.has_whole_runs(route.logits) && (!route.bias || teams.has_whole_runs(route.bias));
  if (kKeys <= 8 && is_plain && whole_runs) {
    Route plain = route;
    plain.score = Score::kSoftmax;
    plain.groups = plain.group_top = 1;
    plain.bias = {};
    plain.logits.column_stride = 1;
    return route_in_registers<kKeys>(plain, Teams(plain), true, token, weights, ids);
  }
  return route_in_registers<kKeys>(route, teams, whole_runs, token, weights, ids);
}

MOESAIC_INLINE int keys_needed(const Route& route, const Teams& teams) {
  const bool unusual = route.given_ids || route.score == Score::kSparsemixer;
  return unusual || route.top_k > kWarpSize || route.groups > kWarpSize ? INT32_MAX : teams.members_of(0);
}

// Tries the first of these sizes that is enough.
template <int kKeys, int... kLarger>
__device__ __forceinline__ bool route_with_fewest_keys(const Route& route, const Teams& teams, int64_t token,
                                                       float* weights, int32_t* ids) {
  if (keys_needed(route, teams) <= kKeys) return route_with_keys<kKeys>(route, teams, token, weights, ids);
  if constexpr (sizeof...(kLarger) > 0) return route_with_fewest_keys<kLarger...>(route, teams, token, weights, ids);
  return false;
}

}  // namespace routing

// How many keys each lane would have to keep in registers; more than any lane can if the step cannot be done that way.
inline int keys_per_lane(const Route& route) { return routing::keys_needed(route, routing::Teams(route)); }

// route_token() for a kernel that is compiled for only some numbers of keys per lane.
template <int... kKeys>
__device__ __forceinline__ void route_token_with(const Route& route, int64_t token, float* weights, int32_t* ids) {
  if (!routing::route_with_fewest_keys<kKeys...>(route, routing::Teams(route), token, weights, ids)) [[unlikely]] {
    routing::route_by_rereading(route, token, weights, ids);
  }
#pragma unroll 1
  for (int i = routing::lane_index(); i < route.shared; i += kWarpSize) {
    ids[route.top_k + i] = static_cast<int32_t>(route.logits.columns) + i;
    weights[route.top_k + i] = route.shared_weights ? route.shared_weights.at(token, i) : 1.F;
  }
}

// One whole, converged warp writes the token's top_k + shared entries to weights[0...] and ids[0...], which may lie in
// shared memory. Any lane may write any entry, so a barrier must come before they are read.
__device__ __forceinline__ void route_token(const Route& route, int64_t token, float* weights, int32_t* ids) {
  route_token_with<4, 8, 16, 32>(route, token, weights, ids);
}

}  // namespace moesaic::cuda
