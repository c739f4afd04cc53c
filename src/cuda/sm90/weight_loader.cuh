// Brings a tile's weights into the pipeline by TMA, as they lie in the checkpoint.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

// For the one thread that loads a tile of kBits-bit weights. kMajor is Major::K if an output's weights are contiguous,
// and Major::MN for transposed weights.
template <class Tile, int kBits, Major kMajor = Major::K>
class WeightLoader {
 public:
  // Two slabs a team come one by one. With one, a single box has the whole tile and interleaves its runs.
  static constexpr int kBoxRows = Tile::kSlabs == 1 ? Tile::kRows : kMmaRows;
  static constexpr int kBoxBytes = std::min(kLineBytes, Tile::kDepth* kBits / 8);
  static constexpr int kLines = Tile::kDepth * kBits / 8 / kBoxBytes;
  static_assert(kMajor == Major::K || (kBits == 16 && Tile::kSlabs == 2), "a transposed run must fill a line");

  struct Stage {
    alignas(1024) char lines[kLines][Tile::kRows * kBoxBytes];
  };

  __device__ __forceinline__ WeightLoader(const Pass& pass, const Work& work)
      : map_(&pass.weight_map),
        expert_(work.expert),
        pairs_runs_(Tile::kSlabs == 1 && Tile::has_halves(pass)),
        hint_(static_cast<uint64_t>(work.sole_group ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL)) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      outputs_[box] = Tile::output_of(pass, work.block, box * kBoxRows);
      if (outputs_[box] >= 0) bytes_ += kLines * (kBoxes == 1 ? pass.rows : kBoxRows) * kBoxBytes;
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t bytes() const { return bytes_; }

  __device__ __forceinline__ void load(Stage& stage, int step, uint64_t* barrier) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int output = outputs_[box];
      if (box > 0 && output < 0) break;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int input = (step * kLines + line) * (kBits == 16 ? kLineSize : kBoxBytes);
        char* target = stage.lines[line] + box * kBoxRows * kBoxBytes;
        if (pairs_runs_) {
          cute::SM90_TMA_LOAD_5D::copy(map_, barrier, hint_, target, input, 0, 0, output / Tile::kRun, expert_);
        } else if (kMajor == Major::K) {
          cute::SM90_TMA_LOAD_3D::copy(map_, barrier, hint_, target, input, output, expert_);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(map_, barrier, hint_, target, output, input, expert_);
        }
      }
    }
  }

 private:
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr int kBoxes = Tile::kRows / kBoxRows;

  const CUtensorMap* map_;
  int expert_;
  bool pairs_runs_;
  uint64_t hint_;
  int outputs_[kBoxes];
  uint32_t bytes_ = 0;
};

}  // namespace moesaic::cuda::sm90
