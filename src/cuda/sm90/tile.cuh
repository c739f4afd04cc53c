// The shape of a tile, and which of an expert's weights it holds.
#pragma once

#include "cuda/sm90/job.h"
#include "cuda/sm90/wgmma.cuh"

namespace moesaic::cuda::sm90 {

// Each of kTeams warpgroups multiplies kSlabs slabs of 64 weight rows by up to kTokens tokens. A stage of the pipeline
// holds kDepth inputs of every row and token. A tile is multiplied at a width that is a multiple of kUnit.
template <int kTeamCount, int kSlabCount, int kTokenCount, int kInputCount, int kWidthUnit = 16>
struct TileShape {
  static constexpr int kTeams = kTeamCount;
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kInputCount;
  static constexpr int kUnit = kWidthUnit;

  static constexpr int kRows = kTeams * kSlabs * kMmaRows;
  static constexpr int kMathThreads = kTeams * kWarpgroupSize;
  // Where gate and up are the two halves of the weights, the tile's rows alternate between them in runs, so that one
  // thread gets both: in its two slabs, or in the two rows that it has of its one.
  static constexpr int kRun = kSlabs == 1 ? 8 : kMmaRows;
  static_assert(kSlabs <= 2 && kTokens % 32 == 0);

  using Sums = float[kSlabs][kTokens / 2];

  // Row `row` of the tile computes output first_output() + offset_of(row). Each bit of `row` adds its own part.
  static __device__ __forceinline__ int first_output(const Gemm& gemm, int block) {
    return block * (gemm.has_halves() ? kRows / 2 : kRows);
  }
  static __device__ __forceinline__ int offset_of(const Gemm& gemm, unsigned row) {
    const int half = static_cast<int>(gemm.weights.outputs) / 2;
    return gemm.has_halves() ? row / (2 * kRun) * kRun + row % kRun + row / kRun % 2 * half : row;
  }

  // That output, or -1 past the end of the weights.
  static __device__ __forceinline__ int output_of(const Gemm& gemm, int block, unsigned row) {
    const int first = first_output(gemm, block);
    const int later = first + offset_of(gemm, gemm.has_halves() ? row | kRun : row);  // of a gate and its up
    return static_cast<unsigned>(later) < gemm.weights.outputs ? first + offset_of(gemm, row) : -1;
  }

  // The first of the two tile rows, 8 apart, whose sums a math thread holds for one of its slabs.
  static __device__ __forceinline__ int row_of(unsigned thread, int slab) {
    const int warp = thread % kWarpgroupSize / kWarpSize;
    return (thread / kWarpgroupSize * kSlabs + slab) * kMmaRows + warp * 16 + thread % kWarpSize / 4;
  }

  // sums = change(sums, term(output)) in a math thread's rows, with one call of `term` for each.
  template <class Term, class Change>
  static __device__ __forceinline__ void update_rows(Sums& sums, const Gemm& gemm, int block, int thread, Term term,
                                                     Change change) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = row_of(thread, slab);
      const float terms[] = {term(max(output_of(gemm, block, row), 0)), term(max(output_of(gemm, block, row + 8), 0))};
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[slab][i] = change(sums[slab][i], terms[i / 2 % 2]);
    }
  }
};

}  // namespace moesaic::cuda::sm90
