// The weight policy for FP8 and many tokens. It makes the sums of fp8_weights.cuh, with wgmma's operands swapped.
//
// Every partial sum is multiplied by its token's scale. With tokens as the N dimension a thread would read dozens of
// those in every stage, which takes longer than the multiplies. Here a team has 64 tokens and a thread has two, and
// each slab is 128 rows of the weights.
#pragma once

#include "cuda/sm90/swapped_epilogue.cuh"
#include "cuda/sm90/token_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

// Needs what Fp8Weights needs.
template <class ElementType>
struct SwappedFp8Weights {
  using Element = ElementType;
  using Tile = TileShape<2, 2, 2 * kMmaRows, kFp8Group, kMmaRows>;
  using Loader = WeightLoader<Tile, 8>;
  using Tokens = TokenLoader<Tile, RowForm::kFp8>;
  using Scales = typename Tokens::Scales;
  using Output = SwappedEpilogue<SwappedFp8Weights>;
  static constexpr int kScaleThreads = 0;
  static constexpr Format kFormat = Format::kFp8;
  static constexpr float kSumFactor = 1;

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Pass& pass, const Work& work, int team, int thread)
        : pass_(pass), team_(team), first_scale_(scale_place(Output::token_of(thread))) {
      const int output = max(Tile::output_of(pass, work.block, lane() % kRuns * kRunRows), 0);
      row_scales_ = row_scales(pass.gemm.weights, work.expert, output).scales;
      read_scales(0);
    }

    // kWidth is the number of weight rows.
    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& token_scales, int step,
                                             Callback previous_retired) {
      constexpr int kSlabs = kWidth / kSlabRows;
      const float own[] = {token_scales[first_scale_], token_scales[first_scale_ + scale_place(8)]};
      previous_retired();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const uint64_t a = tokens + team_ * kMmaRows * kLineBytes / 16;
        const uint64_t b = describe(stage.lines[0]) + slab * kSlabRows * kLineBytes / 16;
        fence_sums<kSlabRows / 2>(partial_);
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int offset = descriptor_offset<Major::K>(k, 0);
          Wgmma<__nv_fp8_e4m3, kSlabRows>::run(partial_, a + offset, b + offset, k > 0);
        }
        cute::warpgroup_commit_batch();
        if (slab == 0 && step == 0) [[unlikely]]
          scale_ = widened_scale();
        float factors[kSlabRuns][2];
#pragma unroll
        for (int run = 0; run < kSlabRuns; ++run) {
          const float scale = __shfl_sync(kAllLanes, scale_, slab * kSlabRuns + run);
#pragma unroll
          for (int token = 0; token < 2; ++token) {
            factors[run][token] = own[token] * scale;
            cute::warpgroup_fence_operand(factors[run][token]);
          }
        }
        // These branches also keep ptxas from moving the shuffles past the wait.
        if (slab == 0 && step % 2 == 0) read_scales(step + 2);
        if (slab == kSlabs - 1) scale_ = step % 2 == 0 ? __shfl_down_sync(kAllLanes, scale_, kRuns) : widened_scale();
        cute::warpgroup_wait<0>();
        fence_sums<kSlabRows / 2>(partial_);
#pragma unroll
        for (int i = 0; i < kSlabRows / 2; ++i) {
          sums[slab][i] = fmaf(partial_[i], factors[2 * i / kRunRows][i / 2 % 2], sums[slab][i]);
        }
      }
    }

   private:
    static constexpr int kSlabRows = Output::kUnit;
    // The rows of a run share their scales. Half of the lanes have those of this stage, and half of the next.
    static constexpr int kRunRows = 16;
    static constexpr int kRuns = Tile::kRows / kRunRows;
    static constexpr int kSlabRuns = kSlabRows / kRunRows;
    static_assert(2 * kRuns == kWarpSize);

    __device__ __forceinline__ void read_scales(int step) {
      next_scale_ = load_block_scale(pass_.gemm.weights, row_scales_, step + lane() / kRuns);
    }

    [[nodiscard]] __device__ __forceinline__ float widened_scale() const {
      return widened_block_scale(pass_.gemm.weights, next_scale_);
    }

    const Pass& pass_;
    int team_;
    unsigned first_scale_;  // the place of this thread's first token
    const void* row_scales_;
    uint32_t next_scale_ = 0;
    float scale_ = 0;
    float partial_[kSlabRows / 2] = {};
  };
};

}  // namespace moesaic::cuda::sm90
