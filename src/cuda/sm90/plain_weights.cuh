// The weight policy for bf16 and fp16: TMA puts the weights where wgmma reads them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

// kMajor is Major::K if an output's weights are contiguous, and Major::MN for transposed weights.
template <class ElementType, Major kMajor, class Shape>
class PlainWeights {
 public:
  using Element = ElementType;
  using Tile = Shape;
  static constexpr int kBoxRows = kMajor == Major::K ? Tile::kRun : kLineSize;
  static_assert(kMajor == Major::K || Tile::kRun == kLineSize, "a transposed run must fill a line");

  struct Stage {
    alignas(1024) char lines[Tile::kLines][Tile::kRows * kLineBytes];
  };

  // For the one thread that loads a tile.
  class Loader {
   public:
    __device__ __forceinline__ Loader(const Pass& pass, const Work& work)
        : map_(&pass.weight_map),
          expert_(work.expert),
          hint_(work.sole_group ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        outputs_[run] = Tile::output_of(pass.gemm, work.block, run * Tile::kRun);
        if (outputs_[run] >= 0) bytes_ += Tile::kLines * kRunBytes;
      }
    }

    [[nodiscard]] __device__ __forceinline__ uint32_t bytes() const { return bytes_; }

    __device__ __forceinline__ void load(Stage& stage, int step, uint64_t* barrier) const {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (outputs_[run] < 0) break;
#pragma unroll
        for (int line = 0; line < Tile::kLines; ++line) {
          const int input = step * Tile::kDepth + line * kLineSize;
          cute::SM90_TMA_LOAD_3D::copy(map_, barrier, static_cast<uint64_t>(hint_), stage.lines[line] + run * kRunBytes,
                                       kMajor == Major::K ? input : outputs_[run],
                                       kMajor == Major::K ? outputs_[run] : input, expert_);
        }
      }
    }

   private:
    static constexpr int kRuns = Tile::kRows / Tile::kRun;
    static constexpr int kRunBytes = Tile::kRun * kLineBytes;

    const CUtensorMap* map_;
    int expert_;
    cute::TMA::CacheHintSm90 hint_;
    int outputs_[kRuns];
    uint32_t bytes_ = 0;
  };

  // Starts a team's multiplies for one stage, and returns once those of the stage before have finished.
  template <int kWidth>
  static __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const Stage& stage, uint64_t tokens,
                                                  int team, bool accumulate) {
    constexpr int kSlabBytes = kMmaRows * kLineBytes;
    const uint64_t weights = describe(stage.lines[0] + team * Tile::kSlabs * kSlabBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int line = 0; line < Tile::kLines; ++line) {
#pragma unroll
      for (int k = 0; k < kLineSize / kMmaDepth; ++k) {
        const uint64_t b = tokens + line * Tile::kTokens * kLineBytes / 16 + k * kDescriptorStep<Major::K>;
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          const uint64_t a = weights + (line * sizeof(stage.lines[0]) + slab * kSlabBytes) / 16 + k * kDescriptorStep<kMajor>;
          Wgmma<Element, kWidth, kMajor>::run(sums[slab], a, b, accumulate || line > 0 || k > 0);
        }
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }
};

}  // namespace moesaic::cuda::sm90
