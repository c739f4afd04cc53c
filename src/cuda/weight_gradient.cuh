// What the weight-gradient kernels share: the order of an expert's tiles, and the gathering of the rows they sum over.
#pragma once

#include "core/backward_steps.h"
#include "cuda/launch.cuh"

namespace moesaic::cuda {

// The tiles of one expert's gradient. They are taken in bands of columns, so that those in work at one time share both
// operands in L2.
struct GradientTiles {
  static constexpr unsigned kBand = 8;

  unsigned down = 0;
  unsigned across = 0;

  GradientTiles(const Matrix& out, int rows, int columns)
      : down(ceil_div(out.rows, rows)), across(ceil_div(out.columns, columns)) {}

  [[nodiscard]] MOESAIC_INLINE int64_t count() const { return int64_t{down} * across; }

  // The row (y) and column (x) of a tile, in tiles.
  [[nodiscard]] __device__ __forceinline__ uint2 operator[](unsigned index) const {
    const unsigned band_start = index / down / kBand * kBand;
    const unsigned band = min(kBand, across - band_start);
    index -= band_start * down;
    return {band_start + index % band, index / band};
  }
};

// Tells a warp the sources of kDepth rows at a time. Slots are read kAhead steps before they are needed.
template <int kDepth, int kAhead>
class SourceRows {
 public:
  __device__ __forceinline__ SourceRows(const RowSource& source, int begin, int end)
      : source_(source), next_(begin), end_(end) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) read_slots(slots_[i]);
  }

  // Moves to the first rows, and then on by kDepth each time. The whole warp calls this and at().
  __device__ __forceinline__ void advance() {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      sources_[i] = source_.slots != nullptr ? slots_[0][i] / static_cast<uint32_t>(source_.top_k) : slots_[0][i];
#pragma unroll
      for (int step = 1; step < kAhead; ++step) slots_[step - 1][i] = slots_[step][i];
    }
    read_slots(slots_[kAhead - 1]);
  }

  // The source of row `first` + `offset` of this step, given that `first` is the same in all lanes and that the sum
  // lies in the same 32 rows. Past the end it means nothing.
  __device__ __forceinline__ uint32_t at(int first, int offset) const {
    static_assert(kEach <= 2);
    return __shfl_sync(kAllLanes, first < kWarpSize ? sources_[0] : sources_[kEach - 1], first + offset);
  }

  // The same for any row, more slowly.
  __device__ __forceinline__ int64_t find(int row) const { return source_.source(row); }

 private:
  static constexpr int kEach = kDepth / kWarpSize;

  __device__ __forceinline__ void read_slots(uint32_t (&slots)[kEach]) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = next_ + i * kWarpSize + static_cast<int>(threadIdx.x % kWarpSize);
      slots[i] = source_.slots != nullptr && row < end_ ? source_.slots[row] : row;
    }
    next_ += kDepth;
  }

  const RowSource& source_;
  int next_;
  int end_;
  uint32_t slots_[kAhead][kEach];
  uint32_t sources_[kEach];
};

}  // namespace moesaic::cuda
