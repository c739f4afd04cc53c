// Builds the send buffer of expert parallelism. Packing is one launch, whose blocks have three jobs:
//
//   describe  one block for each token writes what differs between its rows, the ids and the weights, along with
//             the scales, and x itself if that is not made of aligned vectors
//   copy      one block for each piece of a token reads it once, and writes it to every row of that token
//   vacate    under a capacity, one block for each row fills it if it holds no token
//
// The jobs write disjoint bytes, so no block waits for another.
#include "core/dispatch.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/portable.h"

namespace moesaic::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorsPerThread = 2;
constexpr int kWordsPerVector = kVectorBytes / 4;
static_assert(kVectorBytes == kPackAlignment);

__global__ void __launch_bounds__(kThreads) address_slots(const __grid_constant__ Address step) {
  await_previous_kernel();
  const unsigned slot = blockIdx.x * kThreads + threadIdx.x;
  const auto top_k = static_cast<unsigned>(step.ids.columns);
  if (slot < step.ids.rows * top_k) step.out[slot] = step.of(slot / top_k, slot % top_k);
}

// The row of a slot, or -1.
__device__ __forceinline__ int32_t row_of(const Pack& step, int64_t token, int64_t choice) {
  const int64_t row = choice < step.row_map.columns ? step.row_map.int_at(token, choice) : kNoRow;
  return row >= 0 && row < step.out.rows ? static_cast<int32_t>(row) : kNoRow;
}

__device__ __forceinline__ void describe(const Pack& step, int64_t token, int first_word) {
  for (int64_t choice = threadIdx.x / kWarpSize; choice < step.row_map.columns; choice += kThreads / kWarpSize) {
    const int32_t row = row_of(step, token, choice);
    if (row < 0) continue;
    for (int i = first_word + static_cast<int>(threadIdx.x % kWarpSize); i < step.out.columns; i += kWarpSize) {
      step.out.row<uint32_t>(row)[i] = step.word(token, choice, i);
    }
  }
}

__device__ __forceinline__ void copy(const Pack& step, int64_t token, unsigned piece, unsigned vectors) {
  const auto* source = reinterpret_cast<const uint4*>(static_cast<const char*>(step.x.data) +
                                                      token * step.x.row_stride * element_size(step.x.dtype));
  const unsigned first = piece * kThreads * kVectorsPerThread + threadIdx.x;
  uint4 values[kVectorsPerThread];
#pragma unroll
  for (unsigned i = 0; i < kVectorsPerThread; ++i) {
    values[i] = first + i * kThreads < vectors ? __ldcs(source + first + i * kThreads) : uint4{};
  }
  for (int64_t first_choice = 0; first_choice < step.row_map.columns; first_choice += kWarpSize) {
    const int32_t row = row_of(step, token, first_choice + threadIdx.x % kWarpSize);
    for (unsigned lanes = __ballot_sync(kAllLanes, row >= 0); lanes != 0; lanes &= lanes - 1) {
      const int32_t target = __shfl_sync(kAllLanes, row, __ffs(static_cast<int>(lanes)) - 1);
      auto* out = reinterpret_cast<uint4*>(step.out.row<uint32_t>(target));
#pragma unroll
      for (unsigned i = 0; i < kVectorsPerThread; ++i) {
        if (first + i * kThreads < vectors) out[first + i * kThreads] = values[i];
      }
    }
  }
}

__device__ __forceinline__ void vacate(const Pack& step, int64_t row) {
  if (!step.is_vacant(row)) return;
  auto* out = step.out.row<uint32_t>(row);
  const int thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i < step.ids_at / kWordsPerVector; i += kThreads) reinterpret_cast<uint4*>(out)[i] = {};
  for (int i = step.ids_at + thread; i < step.out.columns; i += kThreads) out[i] = step.vacant_word(i);
}

// `vectors` of each row of x are copied, in `pieces` pieces.
__global__ void __launch_bounds__(kThreads)
    pack_rows(const __grid_constant__ Pack step, const unsigned vectors, const unsigned pieces) {
  await_previous_kernel();
  const unsigned token = blockIdx.x / (pieces + 1);
  const unsigned job = blockIdx.x % (pieces + 1);
  if (token >= step.x.rows) {
    vacate(step, blockIdx.x - step.x.rows * (pieces + 1));
  } else if (job == 0) {
    describe(step, token, static_cast<int>(vectors) * kWordsPerVector);
  } else {
    copy(step, token, job - 1, vectors);
  }
}

}  // namespace

void Portable::address(Run& run, const Address& step) const {
  launch(run, address_slots, {blocks_for(step.ids.rows * step.ids.columns, kThreads), kThreads}, step);
}

void Portable::pack(Run& run, const Pack& step) const {
  const unsigned vectors = step.x.has_vectors_of(kVectorBytes) ? step.scales_at / kWordsPerVector : 0;
  const unsigned pieces = ceil_div(vectors, kThreads * kVectorsPerThread);
  const int64_t blocks = step.x.rows * (pieces + 1) + (step.capacity > 0 ? step.out.rows : 0);
  launch(run, pack_rows, {blocks_for(blocks), kThreads}, step, vectors, pieces);
}

}  // namespace moesaic::cuda
