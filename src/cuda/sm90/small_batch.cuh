// Routing, sorting and combining inside the persistent kernel, so that a few tokens take one launch.
//
// Every block routes and sorts the whole batch into its own shared memory. That repeats work, but no block waits for
// another before it starts on the weights. The arithmetic is that of the standalone kernels, and so are the bits.
#pragma once

#include "cuda/combine.cuh"
#include "cuda/route.cuh"
#include "cuda/sm90/queue.cuh"

namespace moesaic::cuda::sm90 {

class SmallBatchTables {
 public:
  // One warp starts the routing's input and the tokens on their way to L2.
  static __device__ __forceinline__ void prefetch(const Job& job) {
    const auto rows_of = [](const Matrix& matrix) {
      const int64_t size = element_size(matrix.dtype);
      const int64_t offset = (blockIdx.x / 2 % 8 * kWarpSize + lane()) * 64;
      if (matrix.column_stride != 1 || offset >= matrix.columns * size) return;
      for (int64_t row = blockIdx.x / 16; row < matrix.rows; row += ceil_div(gridDim.x, 16)) {
        prefetch_to_l2(static_cast<const char*>(matrix.data) + row * matrix.row_stride * size + offset);
      }
    };
    rows_of(blockIdx.x % 2 == 1 ? job.passes[0].gemm.in : job.small.routes ? job.small.route.logits : job.small.ids);
  }

  // All the block's warps fill the tables. A barrier follows.
  __device__ __forceinline__ void fill(const SmallBatch& batch, int warp, int warps) {
    const int thread = warp * kWarpSize + lane();
    const int threads = warps * kWarpSize;
    const auto tokens = static_cast<int>(batch.ids.rows);
    const auto top_k = static_cast<int>(batch.ids.columns);
    const int slots = tokens * top_k;
    if (batch.routes) {
#pragma unroll 1
      for (int token = warp; token < tokens; token += warps) {
        route_token(batch.route, token, weights_ + token * top_k, row_map_ + token * top_k);
        __syncwarp();
        for (int slot = token * top_k + lane(); slot < (token + 1) * top_k; slot += kWarpSize) {
          classify(batch, slot, row_map_[slot]);
        }
      }
    } else {
      for (int slot = thread; slot < slots; slot += threads) {
        weights_[slot] = batch.combine.weights.at(slot / top_k, slot % top_k);
        classify(batch, slot, batch.ids.int_at(slot / top_k, slot % top_k));
      }
    }
    if (thread < 4) keys_[slots + thread] = UINT32_MAX;
    __syncthreads();
    for (int slot = thread; slot < slots; slot += threads) place(slot, slots);
  }

  [[nodiscard]] __device__ __forceinline__ const int32_t* slots() const { return slots_; }

  // One warp lists the experts that have rows.
  __device__ __forceinline__ RowRanges list_experts(const SmallBatch& batch) {
    const auto slots = static_cast<int>(batch.ids.rows * batch.ids.columns);
    int count = 0;
    int rows = 0;
#pragma unroll 1
    for (int row = lane(); row - lane() < slots; row += kWarpSize) {
      const int32_t expert = row < slots ? row_experts_[row] : -1;
      const bool starts = expert >= 0 && (row == 0 || row_experts_[row - 1] != expert);
      const unsigned starters = __ballot_sync(kAllLanes, starts);
      if (starts) {
        const int index = count + __popc(starters & ((1U << lane()) - 1));
        experts_[index] = expert;
        offsets_[index] = row;
      }
      count += __popc(starters);
      rows += __popc(__ballot_sync(kAllLanes, expert >= 0));
    }
    if (lane() == 0) offsets_[count] = rows;
    __syncwarp();
    return {count, offsets_, experts_};
  }

  // The math threads of all blocks share the output. Nothing waits for this, so it needs no tickets.
  template <class Element>
  __device__ __forceinline__ void combine(const Job& job, uint32_t tiles, int thread, int threads) {
    Combine step = job.small.combine;
    step.row_map = dense(row_map_, DType::kInt32, step.row_map.rows, step.row_map.columns);
    step.weights = dense(weights_, DType::kFloat32, step.row_map.rows, step.row_map.columns);
    const auto per_token = static_cast<uint32_t>(step.out.columns / 8);
    const auto vectors = static_cast<uint32_t>(step.out.rows) * per_token;
    bool stored = false;
    const auto await_rows = [&](auto& terms) {
      for (const Element* source : terms.sources)
        asm volatile("" ::"l"(source));  // or they are computed after the wait
      if (!stored) await_stored(job.counters + job.counter_count - 1, tiles);
      stored = true;
    };
    for (uint32_t vector = blockIdx.x * threads + thread; vector < vectors; vector += gridDim.x * threads) {
      combine_vector<Element, 8, 1>(step, vector / per_token, vector % per_token * 8, 0, await_rows);
    }
  }

 private:
  static constexpr int kSlots = SmallBatch::kMaxSlots;
  static constexpr uint32_t kNotLocal = uint32_t{SmallBatch::kMaxExperts} * kSlots;

  // Keys are distinct, and order the slots by expert. Those without a row come last.
  __device__ __forceinline__ void classify(const SmallBatch& batch, int slot, int64_t id) {
    const int32_t expert = batch.experts.classify(id);
    row_map_[slot] = expert;
    keys_[slot] = (expert >= 0 ? expert * kSlots : kNotLocal) + slot;
  }

  __device__ __forceinline__ void place(int slot, int slots) {
    const uint32_t key = keys_[slot];
    int row = 0;
#pragma unroll 4
    for (int other = 0; other < slots; other += 4) {
      const uint4 keys = *reinterpret_cast<const uint4*>(keys_ + other);
      row += (keys.x < key) + (keys.y < key) + (keys.z < key) + (keys.w < key);
    }
    row_experts_[row] = row_map_[slot];
    slots_[row] = slot;
    if (key < kNotLocal) row_map_[slot] = row;
  }

  alignas(16) uint32_t keys_[kSlots + 4];
  float weights_[kSlots];
  int32_t row_map_[kSlots];  // on the way it holds each slot's id, and then its local expert
  int32_t row_experts_[kSlots];
  int32_t slots_[kSlots];
  int32_t experts_[kSlots];
  int32_t offsets_[kSlots + 1];
};

}  // namespace moesaic::cuda::sm90
