// Brings a tile's weights into the pipeline by TMA, as they lie in the checkpoint.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/formats.h"
#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

__device__ __forceinline__ bool scales_whole_rows(const WeightStack& weights) {
  return weights.scales.first.columns == 1;
}

// Applies what scales a whole row, and `unit`, to a math thread's finished sums.
template <class Tile>
__device__ __forceinline__ void scale_rows(typename Tile::Sums& sums, const Gemm& gemm, const Work& work, int thread,
                                           float unit) {
  const WeightStack& weights = gemm.weights;
  if (unit == 1 && !scales_whole_rows(weights) && !weights.global_scales) return;
  const auto factor = [&](int output) {
    const float scale = scales_whole_rows(weights) ? row_scales(weights, work.expert, output).scale(0) : 1.F;
    return scale * global_scale_of(weights, work.expert, output) * unit;
  };
  Tile::update_rows(sums, gemm, work.block, thread, factor, [](float sum, float by) { return __fmul_rn(sum, by); });
}

// Starts a row's scales, which are contiguous, on their way to L2.
__device__ __forceinline__ void prefetch_scales(const WeightStack& weights, const RowScales& row) {
  const int bytes = static_cast<int>(weights.scales.first.columns) * element_size(row.dtype);
#pragma unroll 1
  for (int byte = 0; byte < bytes + 63; byte += 64) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(row.scales) + min(byte, bytes - 1)));
  }
}

// For the one thread that loads a tile of kBits-bit weights. kMajor is Major::K if an output's weights are contiguous,
// and Major::MN for transposed weights.
template <class Tile, int kBits, Major kMajor = Major::K>
class WeightLoader {
 public:
  static constexpr int kBoxRows = kMajor == Major::K ? Tile::kRun : kLineSize;
  static constexpr int kBoxBytes = std::min(kLineBytes, Tile::kDepth* kBits / 8);
  static constexpr int kLines = Tile::kDepth * kBits / 8 / kBoxBytes;
  static_assert(kMajor == Major::K || (kBits == 16 && Tile::kRun == kLineSize), "a transposed run must fill a line");

  struct Stage {
    alignas(1024) char lines[kLines][Tile::kRows * kBoxBytes];
  };

  __device__ __forceinline__ WeightLoader(const Pass& pass, const Work& work)
      : map_(&pass.weight_map),
        expert_(work.expert),
        hint_(work.sole_group ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      outputs_[run] = Tile::output_of(pass.gemm, work.block, run * Tile::kRun);
      if (outputs_[run] >= 0) bytes_ += kLines * kRunBytes;
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t bytes() const { return bytes_; }

  __device__ __forceinline__ void load(Stage& stage, int step, uint64_t* barrier) const {
    each_box(step, [&](int line, int run, int column, int row) {
      char* target = stage.lines[line] + run * kRunBytes;
      cute::SM90_TMA_LOAD_3D::copy(map_, barrier, static_cast<uint64_t>(hint_), target, column, row, expert_);
    });
  }

  // To L2 only.
  __device__ __forceinline__ void prefetch(int step) const {
    each_box(step, [&](int, int, int column, int row) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map_, column, row, expert_);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void each_box(int step, Visit visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (outputs_[run] < 0) break;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int input = (step * kLines + line) * (kBits == 16 ? kLineSize : kBoxBytes);
        visit(line, run, kMajor == Major::K ? input : outputs_[run], kMajor == Major::K ? outputs_[run] : input);
      }
    }
  }

  static constexpr int kRuns = Tile::kRows / Tile::kRun;
  static constexpr int kRunBytes = Tile::kRun * kBoxBytes;

  const CUtensorMap* map_;
  int expert_;
  cute::TMA::CacheHintSm90 hint_;
  int outputs_[kRuns];
  uint32_t bytes_ = 0;
};

}  // namespace moesaic::cuda::sm90
