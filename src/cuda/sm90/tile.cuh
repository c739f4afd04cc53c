// The shape of a tile, and which of an expert's weights it holds.
#pragma once

#include "cuda/sm90/job.h"
#include "cuda/sm90/wgmma.cuh"

namespace moesaic::cuda::sm90 {

// The barriers of a block. That of __syncthreads() is 0, and the teams have one each.
inline constexpr int kMathBarrier = 1;
inline constexpr int kTeamBarrier = 2;

__device__ __forceinline__ void sync_team(unsigned math_thread) {
  sync_threads(kTeamBarrier + math_thread / kWarpgroupSize, kWarpgroupSize);
}

// Each of kTeams warpgroups multiplies kSlabs slabs of 64 weight rows by up to kTokens tokens. A stage of the pipeline
// holds kDepth inputs of every row and token. A tile is multiplied at a width that is a multiple of kUnit, or, with
// kHalvesUnit, at half a unit where that is enough.
template <int kTeamCount, int kSlabCount, int kTokenCount, int kInputCount, int kWidthUnit = 16, bool kHalves = false>
struct TileShape {
  static constexpr int kTeams = kTeamCount;
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kInputCount;
  static constexpr int kUnit = kWidthUnit;
  static constexpr bool kHalvesUnit = kHalves;

  static constexpr int kRows = kTeams * kSlabs * kMmaRows;
  static constexpr int kMathThreads = kTeams * kWarpgroupSize;
  // Where gate and up are the two halves of the weights, the tile's rows alternate between them in runs, so that one
  // thread gets both: in its two slabs, or in the two rows that it has of its one.
  static constexpr int kRun = kSlabs == 1 ? 8 : kMmaRows;
  static_assert(kSlabs <= 2 && kTokens % 32 == 0);

  using Sums = float[kSlabs][kTokens / 2];

  static __device__ __forceinline__ bool has_halves(const Pass& pass) { return pass.pair_stride == kRun; }

  // Row `row` of the tile computes output first_output() + offset_of(row). Each bit of `row` adds its own part.
  static __device__ __forceinline__ int first_output(const Pass& pass, int block) { return block * pass.block_stride; }
  static __device__ __forceinline__ int offset_of(const Pass& pass, unsigned row) {
    return row / (2 * kRun) * pass.pair_stride + row / kRun % 2 * pass.run_stride + row % kRun;
  }

  // That output, or -1 for a row that is not used or is past the end of the weights.
  static __device__ __forceinline__ int output_of(const Pass& pass, int block, unsigned row) {
    const uint32_t output = first_output(pass, block) + offset_of(pass, row);
    const uint32_t to_up = has_halves(pass) && (row & kRun) == 0 ? pass.run_stride : 0;  // from a gate
    const bool exists = (row < pass.rows) & (output + to_up < static_cast<uint32_t>(pass.gemm.weights.outputs));
    return exists ? static_cast<int>(output) : -1;
  }

  // The first of the two tile rows, 8 apart, whose sums a math thread holds for one of its slabs.
  static __device__ __forceinline__ int row_of(unsigned thread, int slab) {
    const int warp = thread % kWarpgroupSize / kWarpSize;
    return (thread / kWarpgroupSize * kSlabs + slab) * kMmaRows + warp * 16 + thread % kWarpSize / 4;
  }
};

// Calls visit(std::integral_constant<int, index>{}) for an index from kFirst to before kEnd, after few branches.
template <int kEnd, int kFirst = 0, class Visit>
__device__ __forceinline__ void with_constant(int index, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    visit(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    with_constant<kMiddle, kFirst>(index, visit);
  } else {
    with_constant<kEnd, kMiddle>(index, visit);
  }
}

}  // namespace moesaic::cuda::sm90
