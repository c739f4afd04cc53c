// The queue of tiles that all blocks draw from.
//
// A ticket names a tile, and a tile waits only for tiles with earlier tickets. Only a running block can hold a
// ticket, so the kernel cannot deadlock however few of its blocks the GPU runs at once.
//
// The workspace may hold garbage, and clearing it first would cost a launch. Instead the block that finds no stamp on
// the queue's head sets the stamp and draws ticket 0 in one atomic step, and clears the counters. Whoever draws the
// last ticket takes the stamp off again, so it is never there when a kernel starts.
#pragma once

#include <cuda/atomic>

#include "cuda/sm90/job.h"
#include "cuda/sm90/ring.cuh"

namespace moesaic::cuda::sm90 {

inline constexpr uint64_t kQueueStamp = 0x7fb5'c1e9'ffa3'6d27;

using Counter = ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_device>;

// One thread draws.
__device__ __forceinline__ uint32_t draw_ticket(const Job& job) { return atomicAdd(&job.head->tickets, 1); }

// A whole warp draws the block's first ticket.
__device__ __forceinline__ uint32_t open_queue(const Job& job) {
  uint32_t ticket = 0;
  if (lane() == 0) {
    QueueHead expected{};
    while (true) {
      const QueueHead seen = atomicCAS(job.head, expected, QueueHead{kQueueStamp, 1, job.counter_count > 0});
      if (seen.stamp == expected.stamp && seen.tickets == expected.tickets && seen.clearing == expected.clearing) break;
      if (seen.stamp == kQueueStamp) {
        ticket = draw_ticket(job);
        break;
      }
      expected = seen;
    }
  }
  return __shfl_sync(kAllLanes, ticket, 0);
}

// Every block draws exactly one ticket that is past the tiles.
__device__ __forceinline__ void close_queue(const Job& job, uint32_t ticket, uint32_t tiles) {
  if (ticket != tiles + gridDim.x - 1) return;
  job.head->stamp = 0;
  job.head->tickets = 0;
}

// A whole warp of the block that drew ticket 0.
__device__ __forceinline__ void clear_counters(const Job& job) {
  for (int i = lane(); i < job.counter_count; i += kWarpSize) job.counters[i] = 0;
  __syncwarp();
  if (lane() == 0) Counter(job.head->clearing).store(0, ::cuda::memory_order_release);
}

// The counters are usable on return, in a block that has opened the queue.
__device__ __forceinline__ void await_cleared(const Job& job) {
  while (Counter(job.head->clearing).load(::cuda::memory_order_acquire) != 0) {
  }
}

// One thread publishes the stores of all threads that it has synchronised with.
__device__ __forceinline__ void count_stored(uint32_t* counter, uint32_t tiles) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(tiles) : "memory");
}

// Every thread that is going to read waits. A warp's loads count as one.
__device__ __forceinline__ void await_stored(uint32_t* counter, uint32_t tiles) {
  while (Counter(*counter).load(::cuda::memory_order_acquire) < tiles) {
  }
}

// A tile: one block of an expert's weights times one group of its rows.
struct Work {
  int32_t pass;
  int32_t expert;
  int32_t block;
  int32_t group;  // numbered across all experts; after the last tile, how many tiles the last pass had
  int32_t first_row;
  int32_t rows;    // 0 after the last tile
  int32_t groups;  // of all experts, known in the second pass
  bool sole_group;
};

// What the warps that load a second-pass tile's rows wait for. A tile is stored in kParts parts. Each thread keeps its
// own.
template <int kParts, bool kMayBorrow>
class FirstPass {
 public:
  __device__ __forceinline__ void await(const Job& job, const Work& work) {
    if (work.group == group_) return;
    if (group_ < 0) await_cleared(job);
    group_ = work.group;
    if (kMayBorrow && !finished_ && work.first_row + work.rows > job.passes[1].gemm.out.rows - job.borrowed_rows) {
      for (int group = lane(); group < work.groups; group += kWarpSize)
        await_stored(job.counters + group, kParts * job.passes[0].blocks);
      finished_ = true;
      __syncwarp();
    }
    await_stored(job.counters + work.group, kParts * job.passes[0].blocks);
  }

 private:
  int32_t group_ = -1;  // the last one that was awaited
  bool finished_ = false;
};

// Where each expert's rows are.
struct RowRanges {
  int32_t count;
  const int32_t* offsets;  // [count + 1]
  const int32_t* experts;  // [count], or null for 0, 1, 2...
};

// Turns tickets into tiles, for any number of experts. Tickets only grow, so a warp slides a window of 32 experts
// along, a lane for each. The order is pass, expert, band of groups, block, group: the tiles that run at one time
// then share both their weights and their rows in L2.
template <int kMaxRows, int kRowUnit>
class TileFinder {
 public:
  static constexpr uint32_t kBand = 8;

  __device__ __forceinline__ TileFinder(const Job& job, RowRanges ranges) : job_(job), ranges_(ranges) {
    read_window();
  }

  // The number of tiles, once find() has passed the last.
  [[nodiscard]] __device__ __forceinline__ uint32_t tiles() const { return pass_start_; }

  __device__ __forceinline__ Work find(uint32_t ticket) {
    while (true) {
      const uint32_t blocks = job_.passes[pass_].blocks;
      const uint32_t item = ticket - pass_start_;
      if (const unsigned holders = __ballot_sync(kAllLanes, item < groups_end_ * blocks); holders != 0) {
        return tile_of(__ffs(static_cast<int>(holders)) - 1, item, blocks);
      }
      groups_end_ = __shfl_sync(kAllLanes, groups_end_, kWarpSize - 1);
      first_ += kWarpSize;
      if (first_ >= ranges_.count) {
        pass_groups_ = groups_end_;
        pass_start_ += groups_end_ * blocks;
        if (++pass_ == job_.pass_count) return {.group = static_cast<int32_t>(groups_end_ * blocks)};
        first_ = 0;
        groups_end_ = 0;
      }
      read_window();
    }
  }

 private:
  __device__ __forceinline__ void read_window() {
    start_ = ranges_.offsets[min(first_ + lane(), ranges_.count)];
    rows_ = ranges_.offsets[min(first_ + lane() + 1, ranges_.count)] - start_;
    if (__all_sync(kAllLanes, rows_ <= kMaxRows)) {  // quicker, where every microsecond shows
      groups_end_ += __popc(__ballot_sync(kAllLanes, rows_ > 0) << (kWarpSize - 1 - lane()));
      return;
    }
    uint32_t groups = ceil_div(rows_, kMaxRows);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kAllLanes, groups, distance);
      if (lane() >= distance) groups += before;
    }
    groups_end_ += groups;
  }

  __device__ __forceinline__ Work tile_of(int holder, uint32_t item, uint32_t blocks) const {
    const uint32_t rows = __shfl_sync(kAllLanes, rows_, holder);
    const uint32_t groups = ceil_div(rows, kMaxRows);
    const uint32_t first_group = __shfl_sync(kAllLanes, groups_end_, holder) - groups;
    item -= first_group * blocks;
    Work work{pass_,
              ranges_.experts != nullptr ? ranges_.experts[first_ + holder] : first_ + holder,
              static_cast<int32_t>(item),
              static_cast<int32_t>(first_group),
              __shfl_sync(kAllLanes, start_, holder),
              static_cast<int32_t>(rows),
              static_cast<int32_t>(pass_groups_),
              groups == 1};
    if (groups == 1) return work;

    const uint32_t band = ceil_div(groups, ceil_div(groups, kBand));
    const uint32_t band_start = item / (band * blocks) * band;
    const uint32_t band_groups = min(band, groups - band_start);
    item -= band_start * blocks;
    const uint32_t group = band_start + item % band_groups;
    // Groups differ by at most one unit of rows.
    const uint32_t units = ceil_div(rows, kRowUnit);
    const uint32_t larger = units % groups;
    const uint32_t skipped = (group * (units / groups) + min(group, larger)) * kRowUnit;
    work.block = static_cast<int32_t>(item / band_groups);
    work.group += static_cast<int32_t>(group);
    work.first_row += static_cast<int32_t>(skipped);
    work.rows = static_cast<int32_t>(min((units / groups + (group < larger ? 1 : 0)) * kRowUnit, rows - skipped));
    return work;
  }

  const Job& job_;
  RowRanges ranges_;
  int32_t pass_ = 0;
  uint32_t pass_start_ = 0;
  uint32_t pass_groups_ = 0;
  int32_t first_ = 0;
  // Of this lane's expert:
  int32_t start_ = 0;
  uint32_t rows_ = 0;
  uint32_t groups_end_ = 0;
};

}  // namespace moesaic::cuda::sm90
