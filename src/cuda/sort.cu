// A stable counting sort. Each block places one chunk of the slots, and no block waits for another.
//
//   1. For each expert: how many slots it has in all, and how many before this chunk. A block counts all the slots
//      itself if they are few, and otherwise sums the chunks' histograms, which an earlier launch has made.
//   2. A prefix sum over the experts turns these into the next free row of each.
//   3. The chunk is placed kThreads slots at a time. A slot's row is its expert's next one, plus the slots of that
//   expert
//      in earlier warps (a byte for each warp, read as one vector) and in earlier lanes (a vote).
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/portable.h"
#include "cuda/scan.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kWarps = sizeof(uint4);
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMostChunks = 32;
constexpr int kMostSlotsToRecount = 8192;
constexpr int kMostSharedBytes = 96 * 1024;

// A block's counters. They lie in shared memory, or in the workspace if there are too many experts for that.
struct Counters {
  uint4* per_warp;
  int32_t* next;  // the slots before this chunk, and then the next free row
  int32_t* end;   // the other slots, and then the end of the expert's rows

  static MOESAIC_INLINE int64_t vectors(int experts) { return experts + ceil_div(experts, 2); }

  __device__ __forceinline__ Counters(uint4* memory, int experts)
      : per_warp(memory), next(reinterpret_cast<int32_t*>(memory + experts)), end(next + experts) {}
};

struct Plan {
  unsigned slots = 0;
  unsigned chunk = 0;
  bool contiguous = false;
  int32_t* histograms = nullptr;  // optional [chunks, experts]
  uint4* counters = nullptr;      // unless they fit in shared memory

  [[nodiscard]] __device__ __forceinline__ unsigned begin() const { return blockIdx.x * chunk; }
  [[nodiscard]] __device__ __forceinline__ unsigned end() const { return min(slots, begin() + chunk); }
};

template <bool kShared>
__device__ __forceinline__ Counters cleared_counters(const Plan& plan, int experts) {
  extern __shared__ uint4 shared[];
  uint4* memory = kShared ? shared : plan.counters + blockIdx.x * Counters::vectors(experts);
  if constexpr (!kShared) await_previous_kernel();
  for (int i = static_cast<int>(threadIdx.x); i < Counters::vectors(experts); i += kThreads) memory[i] = {};
  __syncthreads();
  if constexpr (kShared) await_previous_kernel();
  return {memory, experts};
}

template <class Id>
__device__ __forceinline__ Id read_id(const Sort& step, const Plan& plan, unsigned slot, unsigned end) {
  const auto top_k = static_cast<unsigned>(step.ids.columns);
  const int64_t index = plan.contiguous ? slot : step.ids.index(slot / top_k, slot % top_k);
  return slot < end ? static_cast<const Id*>(step.ids.data)[index] : -1;
}

// Counts the slots from `begin` to `end`.
template <class Id>
__device__ __forceinline__ void count(const Sort& step, const Plan& plan, const Counters& counters, unsigned begin,
                                      unsigned end) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (unsigned first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    Id ids[kBatch];
    if (plan.contiguous) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = read_id<Id>(step, {.contiguous = true}, first + i * kThreads, end);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = read_id<Id>(step, {.contiguous = false}, first + i * kThreads, end);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t expert = step.experts.classify(ids[i]);
      if (expert >= 0) atomicAdd((first + i * kThreads < plan.begin() ? counters.next : counters.end) + expert, 1);
    }
  }
  __syncthreads();
}

template <class Id, bool kShared>
__global__ void __launch_bounds__(kThreads) make_histograms(const __grid_constant__ Sort step, const Plan plan) {
  const int experts = step.experts.local;
  const Counters counters = cleared_counters<kShared>(plan, experts);
  count<Id>(step, plan, counters, plan.begin(), plan.end());
  int32_t* histogram = plan.histograms + int64_t{blockIdx.x} * experts;
  for (int e = static_cast<int>(threadIdx.x); e < experts; e += kThreads) histogram[e] = counters.end[e];
}

__device__ __forceinline__ void sum_histograms(const Plan& plan, const Counters& counters, int expert, int experts) {
  int32_t counts[kMostChunks];
#pragma unroll
  for (unsigned i = 0; i < kMostChunks; ++i) counts[i] = i < gridDim.x ? plan.histograms[i * experts + expert] : 0;
  int32_t before = 0;
  int32_t all = 0;
#pragma unroll
  for (unsigned i = 0; i < kMostChunks; ++i) {
    if (i == blockIdx.x) before = all;
    all += counts[i];
  }
  counters.next[expert] = before;
  counters.end[expert] = all - before;
}

// The lanes that have this lane's expert. One vote for each bit is quicker than the match instruction.
__device__ __forceinline__ unsigned lanes_with(int32_t expert, int experts) {
  unsigned lanes = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll 1
  for (int first_bit = 1; first_bit < experts; first_bit <<= 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool set = (expert & first_bit << i) != 0;
      const unsigned votes = __ballot_sync(kAllLanes, set);
      lanes &= set ? votes : ~votes;
    }
  }
  return lanes;
}

__device__ __forceinline__ unsigned sum_of_first_bytes(uint4 vector, int count) {
  const unsigned words[] = {vector.x, vector.y, vector.z, vector.w};
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sum = __dp4a(words[i], __funnelshift_lc(0x01010101U, 0, max(8 * (count - 4 * i), 0)), sum);
  return sum;
}

template <class Id>
__device__ __forceinline__ void place_chunk(const Sort& step, const Plan& plan, const Counters& counters, Id id) {
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  const unsigned earlier_lanes = (1U << threadIdx.x % kWarpSize) - 1;
#pragma unroll 1
  for (unsigned first = plan.begin(); first < plan.end(); first += kThreads) {
    const unsigned slot = first + threadIdx.x;
    const int32_t expert = step.experts.classify(id);
    id = read_id<Id>(step, plan, slot + kThreads, plan.end());
    const unsigned peers = lanes_with(expert, step.experts.local);
    const bool leads = expert >= 0 && (peers & earlier_lanes) == 0;
    uint8_t* tally = reinterpret_cast<uint8_t*>(counters.per_warp + expert) + warp;
    if (leads) *tally = __popc(peers);
    __syncthreads();
    int32_t row = expert;
    if (expert >= 0) {
      row = counters.next[expert] + sum_of_first_bytes(counters.per_warp[expert], warp) + __popc(peers & earlier_lanes);
      step.slots[row] = static_cast<int32_t>(slot);
    }
    if (slot < plan.end()) step.row_map[slot] = row;
    if (first + kThreads >= plan.end()) break;
    __syncthreads();
    if (leads) {
      *tally = 0;
      atomicAdd(counters.next + expert, __popc(peers));
    }
    __syncwarp();
  }
}

// Marks the rows that pad each expert, and those after the last.
__device__ __forceinline__ void mark_unused_rows(const Sort& step, const Counters& counters, unsigned used) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  for (unsigned row = used + thread; row < step.rows; row += gridDim.x * kThreads) step.slots[row] = -1;
  if (step.pad_to == 1) return;
  for (unsigned expert = thread / kWarpSize; expert < step.experts.local; expert += gridDim.x * kWarps) {
    const unsigned end = counters.end[expert];
    const unsigned padded_end = round_up(end, step.pad_to);
    for (unsigned row = end + thread % kWarpSize; row < padded_end; row += kWarpSize) step.slots[row] = -1;
  }
}

template <class Id, bool kShared>
__global__ void __launch_bounds__(kThreads) place_slots(const __grid_constant__ Sort step, const Plan plan) {
  const int experts = step.experts.local;
  const Counters counters = cleared_counters<kShared>(plan, experts);
  const Id first_id = read_id<Id>(step, plan, plan.begin() + threadIdx.x, plan.end());
  if (plan.histograms == nullptr) count<Id>(step, plan, counters, 0, plan.slots);

  const auto padded_count = [&](int expert) {
    if (plan.histograms != nullptr) sum_histograms(plan, counters, expert, experts);
    const unsigned count = counters.next[expert] + counters.end[expert];
    return static_cast<int32_t>(step.pad_to == 1 ? count : round_up(count, step.pad_to));
  };
  const int32_t used = scan_sizes<kThreads>(experts, padded_count, [&](int expert, int32_t offset, int32_t) {
    const int32_t count = counters.next[expert] + counters.end[expert];
    counters.next[expert] += offset;
    counters.end[expert] = offset + count;
    if (blockIdx.x != 0) return;
    step.offsets[expert] = offset;
    if (step.counts != nullptr) step.counts[expert] = count;
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) step.offsets[experts] = used;
  place_chunk(step, plan, counters, first_id);
  mark_unused_rows(step, counters, used);
}

template <class Id, bool kShared>
void launch_sort(Run& run, const Sort& step) {
  const Matrix& ids = step.ids;
  const int experts = step.experts.local;
  const int64_t slots = ids.rows * ids.columns;
  const int64_t most_chunks = kShared ? kMostChunks : std::clamp<int64_t>(slots / experts, 1, kMostChunks);
  const int64_t chunk = round_up(std::max<int64_t>(ceil_div(slots, most_chunks), 1), kThreads);
  const int64_t chunks = std::max<int64_t>(ceil_div(slots, chunk), 1);

  Plan plan{static_cast<unsigned>(slots), static_cast<unsigned>(chunk)};
  plan.contiguous = slots == 0 || ((ids.column_stride == 1 || ids.columns == 1) && ids.row_stride == ids.columns);
  if (!kShared) plan.counters = run.take<uint4>(chunks * Counters::vectors(experts));
  const Grid grid{blocks_for(chunks), kThreads, kShared ? Counters::vectors(experts) * sizeof(uint4) : 0};
  if (slots > kMostSlotsToRecount) {
    plan.histograms = run.take<int32_t>(chunks * experts);
    launch(run, make_histograms<Id, kShared>, grid, step, plan);
  }
  launch(run, place_slots<Id, kShared>, grid, step, plan);
}

template <class Id>
void sort_ids(Run& run, const Sort& step) {
  const bool fits = Counters::vectors(step.experts.local) * sizeof(uint4) <= kMostSharedBytes;
  fits ? launch_sort<Id, true>(run, step) : launch_sort<Id, false>(run, step);
}

}  // namespace

void Portable::sort(Run& run, const Sort& step) const {
  step.ids.dtype == DType::kInt32 ? sort_ids<int32_t>(run, step) : sort_ids<int64_t>(run, step);
}

}  // namespace moesaic::cuda
