// The grid of a kernel that gives each thread one item of one row, whatever the rows' width.
#pragma once

#include "cuda/launch.cuh"

namespace moesaic::cuda {

// Narrow rows share a block. Wide ones are cut into pieces, which consecutive blocks take.
class RowGrid {
 public:
  static constexpr int kThreads = 128;

  struct Place {
    int64_t row;
    int64_t item;
    bool exists;
  };

  RowGrid(int64_t rows, int64_t items) : rows_(rows), items_(items), pieces_(blocks_for(items, kThreads).x) {
    while (1 << width_bits_ < items && 1 << width_bits_ < kThreads) ++width_bits_;
  }

  [[nodiscard]] int64_t blocks() const { return ceil_div(rows_, kThreads >> width_bits_) * pieces_; }
  [[nodiscard]] Grid grid() const { return {blocks_for(blocks()), kThreads}; }
  [[nodiscard]] MOESAIC_INLINE int64_t items() const { return items_; }

  [[nodiscard]] __device__ __forceinline__ Place place(unsigned block) const {
    const int64_t row = int64_t{block / pieces_} * (kThreads >> width_bits_) + (threadIdx.x >> width_bits_);
    const int64_t item = int64_t{block % pieces_} * kThreads + (threadIdx.x & ((1 << width_bits_) - 1));
    return {row, item, row < rows_ && item < items_};
  }

 private:
  int64_t rows_;
  int64_t items_;
  unsigned pieces_;
  int width_bits_ = 0;
};

}  // namespace moesaic::cuda
