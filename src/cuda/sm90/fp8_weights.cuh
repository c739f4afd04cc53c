// The weight policy for FP8: weights and tokens both reach the tensor cores as e4m3.
//
// Each stage is one block of 128 inputs. Its partial sums are multiplied by the weights' and the token's scale and
// added in fp32, since the FP8 tensor cores accumulate in fewer bits. One team does that while the other multiplies.
#pragma once

#include "cuda/sm90/converting_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

// Needs contiguous rows of scales, and either one block to a row or blocks of 16n x 128 that no tile cuts into.
template <class ElementType, class Shape>
struct Fp8Weights {
  using Element = ElementType;
  using Tile = Shape;
  using Loader = WeightLoader<Tile, 8>;
  using Tokens = LoaderOfForm<Element, Tile, RowForm::kFp8, 7>;
  using Scales = typename Tokens::Scales;
  static constexpr int kScaleThreads = 0;
  static_assert(Tile::kDepth == kFp8Group);

  static __device__ __forceinline__ void prefetch(const Gemm& gemm, const Work& work, int thread) {
    const int output = thread < Tile::kRows / 8 ? Tile::output_of(gemm, work.block, thread * 8) : -1;
    if (output >= 0) prefetch_scales(gemm.weights, row_scales(gemm.weights, work.expert, output));
    __syncwarp();
  }

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Gemm& gemm, const Work& work, int team, int thread)
        : gemm_(gemm), work_(work), team_(team), thread_(thread) {
      read_scales(0);
    }

    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& token_scales, int step,
                                             Callback previous_retired) {
      constexpr int kSlabBytes = kMmaRows * kLineBytes;
      const uint64_t weights = describe(stage.lines[0] + team_ * Tile::kSlabs * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        fence_sums<kWidth / 2>(partial_);
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int offset = descriptor_offset<Major::K>(k, 0);
          Wgmma<__nv_fp8_e4m3, kWidth>::run(partial_, weights + slab * kSlabBytes / 16 + offset, tokens + offset,
                                            k > 0);
        }
        cute::warpgroup_commit_batch();
        const float upper = __shfl_sync(kAllLanes, scales_[slab], step % kWarpSize);
        const float lower = Tile::kSlabs == 1 ? __shfl_sync(kAllLanes, scales_[1], step % kWarpSize) : upper;
        if (slab == 0) previous_retired();
        // The tokens' scales are read kAhead vectors before their use, and the first ones during the multiplies.
        constexpr int kVectors = kWidth / 16;
        constexpr int kAhead = std::min(kVectors, 3);
        const auto* source = reinterpret_cast<const float4*>(token_scales.data()) + thread_ % 4;
        float4 vectors[kVectors];
#pragma unroll
        for (int v = 0; v < kAhead; ++v) vectors[v] = source[4 * v];
        cute::warpgroup_wait<0>();
        fence_sums<kWidth / 2>(partial_);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          if (v + kAhead < kVectors) vectors[v + kAhead] = source[4 * (v + kAhead)];
          const float own[] = {vectors[v].x, vectors[v].y, vectors[v].z, vectors[v].w};
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            const float factor = own[j / 4 * 2 + j % 2] * (j / 2 % 2 == 0 ? upper : lower);
            sums[slab][8 * v + j] = fmaf(partial_[8 * v + j], factor, sums[slab][8 * v + j]);
          }
        }
      }
      if ((step + 1) % kWarpSize == 0) read_scales(step + 1);
    }

    __device__ __forceinline__ void finish(typename Tile::Sums& sums) const {
      scale_rows<Tile>(sums, gemm_, work_, unhoistable(thread_), 1);
    }

   private:
    // A warp's rows in one run share their scales, and each lane keeps those of one of the next 32 stages.
    __device__ __forceinline__ void read_scales(int step) {
      const WeightStack& weights = gemm_.weights;
      const int block = min(step + lane(), static_cast<int>(weights.scales.first.columns) - 1);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const int output =
            max(Tile::output_of(gemm_, work_.block, (Tile::row_of(thread_, 0) & ~15) + run * Tile::kRun), 0);
        scales_[run] = scales_whole_rows(weights) ? 1.F : row_scales(weights, work_.expert, output).scale(block);
      }
      __syncwarp();
    }

    const Gemm& gemm_;
    const Work& work_;
    int team_;
    unsigned thread_;
    float scales_[2];
    float partial_[Tile::kTokens / 2] = {};
  };
};

}  // namespace moesaic::cuda::sm90
