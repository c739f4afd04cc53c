// The weight policy for bf16 and fp16: TMA puts the weights where wgmma reads them.
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/token_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

template <class ElementType, Major kMajor, class Shape>
struct PlainWeights {
  using Element = ElementType;
  using Tile = Shape;
  using Loader = WeightLoader<Tile, 16, kMajor>;
  using Tokens = TokenLoader<Tile>;
  using Scales = typename Tokens::Scales;
  using Output = Epilogue<PlainWeights>;
  static constexpr int kScaleThreads = 0;
  static constexpr Format kFormat = Format::kPlain;
  static constexpr float kSumFactor = 1;

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Pass& /*pass*/, const Work& /*work*/, int team, int /*thread*/)
        : team_(team) {}

    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& /*scales*/, int /*step*/,
                                             Callback previous_retired) const {
      constexpr int kSlabBytes = kMmaRows * kLineBytes;
      const uint64_t weights = describe(stage.lines[0] + team_ * Tile::kSlabs * kSlabBytes);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < Tile::kDepth / kMmaDepth; ++k) {
        const uint64_t a = weights + descriptor_offset<kMajor>(k, Tile::kRows);
        const uint64_t b = tokens + descriptor_offset<Major::K>(k, Tile::kTokens);
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          Wgmma<Element, kWidth, kMajor>::run(sums[slab], a + slab * kSlabBytes / 16, b);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      previous_retired();
    }

   private:
    int team_;
  };
};

}  // namespace moesaic::cuda::sm90
