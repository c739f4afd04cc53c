// The weight policy for FP8 and few tokens: weights and tokens both reach the tensor cores as e4m3.
//
// Each stage is one block of 128 inputs. Its partial sums are multiplied by the weights' and the token's scale and
// added in fp32, since the FP8 tensor cores accumulate in fewer bits. One team does that while the other multiplies.
#pragma once

#include "cuda/sm90/converting_loader.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

// Needs contiguous rows of scales, and either one block to a row or blocks of 16n x 128 that no tile cuts into.
template <class ElementType, class Shape>
struct Fp8Weights {
  using Element = ElementType;
  using Tile = Shape;
  using Loader = WeightLoader<Tile, 8>;
  using Tokens = ConvertingLoader<Element, Tile, RowForm::kFp8, Tile::kSlabs == 1 ? 7 : 5>;
  using Scales = typename Tokens::Scales;
  using Output = Epilogue<Fp8Weights>;
  static constexpr int kScaleThreads = 0;
  static constexpr Format kFormat = Format::kFp8;
  static constexpr float kSumFactor = 1;
  static_assert(Tile::kDepth == kFp8Group);

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Pass& pass, const Work& work, int team, int thread)
        : pass_(pass), work_(work), team_(team), thread_(thread) {
      read_scales(0);
    }

    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& token_scales, int step,
                                             Callback previous_retired) {
      constexpr int kSlabBytes = kMmaRows * kLineBytes;
      const uint64_t weights = describe(stage.lines[0] + team_ * Tile::kSlabs * kSlabBytes);
      float4 vectors[kWidth / 16];
#pragma unroll
      for (int v = 0; v < kWidth / 16; ++v)
        vectors[v] = reinterpret_cast<const float4*>(token_scales.data())[4 * v + thread_ % 4];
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
        if (slab == 0 && step % kWarpSize == 0) widen_scales();
        const float upper = __shfl_sync(kAllLanes, scales_[slab], step % kWarpSize);
        const float lower = Tile::kSlabs == 1 ? __shfl_sync(kAllLanes, scales_[1], step % kWarpSize) : upper;
        if (slab == 0) previous_retired();
        cute::warpgroup_wait<0>();
        fence_sums<kWidth / 2>(partial_);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          const float own[] = {vectors[i / 8].x, vectors[i / 8].y, vectors[i / 8].z, vectors[i / 8].w};
          const float factor = own[i / 4 % 2 * 2 + i % 2] * (i / 2 % 2 == 0 ? upper : lower);
          sums[slab][i] = fmaf(partial_[i], factor, sums[slab][i]);
        }
      }
      if ((step + 1) % kWarpSize == 0) [[unlikely]]
        read_scales(step + 1);
    }

   private:
    // A warp's rows in one run share their scales, and each lane keeps those of one of the next 32 stages.
    __device__ __forceinline__ void read_scales(int step) {
      const WeightStack& weights = pass_.gemm.weights;
      const int output = RowTerms<Fp8Weights>::output_of_lane(pass_, work_, unhoistable(thread_));
      const auto own = bit_cast<uint64_t>(row_scales(weights, work_.expert, output).scales);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const auto* row = bit_cast<const void*>(__shfl_sync(kAllLanes, own, run * 8 * Tile::kSlabs));
        scales_[run] = __uint_as_float(load_block_scale(weights, row, step + lane()));
      }
    }

    // Left until the first multiplies are under way, since it waits for the loads.
    __device__ __forceinline__ void widen_scales() {
      for (float& scale : scales_) scale = widened_block_scale(pass_.gemm.weights, __float_as_uint(scale));
    }

    const Pass& pass_;
    const Work& work_;
    int team_;
    unsigned thread_;
    float scales_[2];
    float partial_[Tile::kTokens / 2] = {};
  };
};

}  // namespace moesaic::cuda::sm90
