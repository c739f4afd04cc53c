// The router's product for many tokens. wgmma adds 16 terms as mma.sync does, so the bits are those of cuda/logits.cu.
//
//   tokens, router --TMA--> ring of stages --wgmma--> a segment's sums --> their total --shared memory--> logits
//
// Where there are few tiles, each has a cluster with a block for each segment. The blocks then share out the tile's
// tokens, and read each other's sums.
#include <cooperative_groups.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/logits.cuh"
#include "cuda/sm90/hopper.h"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wgmma.cuh"

namespace moesaic::cuda::sm90 {
namespace {

constexpr int kExperts = 128;                    // in a tile
constexpr int64_t kLeastTermsToSplit = 400'000;  // for each multiprocessor

struct LogitsJob {
  CUtensorMap x_map;
  CUtensorMap router_map;
  Logits step;
  Segments segments;
  int expert_tiles;
};

// Each of kTeams warpgroups multiplies 64 tokens, and one more warp loads.
template <class Element, int kTeams>
class LogitsBlock {
 public:
  static constexpr int kTokens = kTeams * kMmaRows;
  static constexpr int kMathThreads = kTeams * kWarpgroupSize;
  static constexpr int kThreads = kMathThreads + kWarpSize;

  __device__ __forceinline__ void run(const LogitsJob& job) {
    const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    const int first_token = static_cast<int>(blockIdx.x / job.expert_tiles) * kTokens;
    const int first_expert = static_cast<int>(blockIdx.x % job.expert_tiles) * kExperts;
    const int begin = static_cast<int>(blockIdx.y) * job.segments.length;
    const int rest = static_cast<int>(job.step.x.columns) - begin;
    const int steps = ceil_div(gridDim.y > 1 ? min(rest, job.segments.length) : rest, kLineSize);
    if (warp == 0) ring_.initialise(1, kMathThreads / kWarpSize);
    __syncthreads();
    await_previous_kernel();

    const bool multiplies = warp < kMathThreads / kWarpSize;
    Sums total = {};
    if (multiplies) {
      multiply(steps, job.segments.length / kLineSize, warp, total);
    } else if (lane() == 0) {
      load(job, first_token, first_expert, begin, steps);
    }
    // The totals take the stages' place. A barrier of the math warps alone would do, but then racecheck reports the
    // reads in store(), although cluster.sync() comes before them.
    __syncthreads();
    if (multiplies) share(total, warp);
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    store(job.step, first_token, first_expert, warp);
    cluster.sync();  // a block's shared memory goes when it leaves
  }

 private:
  static constexpr int kStages = kTeams == 1 ? 9 : 7;  // all that fit, since few blocks must hide the latency
  using StageRing = Ring<kStages>;
  using Sums = float[kExperts / 2];

  struct Stage {
    alignas(1024) char x[kTokens * kLineBytes];
    char router[kExperts * kLineBytes];
  };

  __device__ __forceinline__ void load(const LogitsJob& job, int first_token, int first_expert, int begin, int steps) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    typename StageRing::Cursor at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const int input = begin + step * kLineSize;
      Stage& stage = stages_[at.slot];
      ring_.await_free(at);
      uint64_t* barrier = ring_.filled_after(at, sizeof(Stage));
      cute::SM90_TMA_LOAD_3D::copy(&job.x_map, barrier, kHint, stage.x, input, first_token, 0);
      cute::SM90_TMA_LOAD_3D::copy(&job.router_map, barrier, kHint, stage.router, input, first_expert, 0);
    }
  }

  __device__ __forceinline__ void multiply(int steps, int segment_steps, int warp, Sums& total) {
    Sums sums = {};
    typename StageRing::Cursor at;
#pragma unroll 1
    for (int left = steps; left > 0; left -= segment_steps) {
      int held = 0;
      int step = 0;
#pragma unroll 1
      do {
        ring_.await_full(at);
        const uint64_t x = describe(stages_[at.slot].x + warp / 4 * kMmaRows * kLineBytes);
        const uint64_t router = describe(stages_[at.slot].router);
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < kLineSize / kMmaDepth; ++k) {
          const int offset = k * kDescriptorStep<Major::K>;
          Wgmma<Element, kExperts>::run(sums, x + offset, router + offset, k > 0 || step > 0);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        ring_.drained(held, step > 0);
        held = at.slot;
        at.advance();
      } while (++step < min(left, segment_steps));
      cute::warpgroup_wait<0>();
      ring_.drained(held);
      fence_sums<kExperts / 2>(sums);
#pragma unroll
      for (int i = 0; i < kExperts / 2; ++i) total[i] += sums[i];
    }
  }

  __device__ __forceinline__ void share(const Sums& total, int warp) {
#pragma unroll
    for (int i = 0; i < kExperts / 2; i += 2) {
      float* pair = &totals_[warp * 16 + lane() / 4 + i % 4 * 4][i / 4 * 8 + lane() % 4 * 2];
      *reinterpret_cast<float2*>(pair) = {total[i], total[i + 1]};
    }
  }

  // A warp takes a token at a time, and a lane four experts.
  __device__ __forceinline__ void store(const Logits& step, int first_token, int first_expert, int warp) {
    constexpr int kWarps = kThreads / kWarpSize;
    const int tokens = min(static_cast<int>(step.out.rows) - first_token, kTokens);
    const int expert = first_expert + lane() * 4;
    const int count = static_cast<int>(step.out.columns) - expert;
    if (count <= 0) return;
    float bias[4] = {};
    if (step.bias) FloatBatch<4>(step.bias, 0, expert, count).get(bias);
#pragma unroll 2
    for (int token = warp * gridDim.y + blockIdx.y; token < tokens; token += kWarps * gridDim.y) {
      auto* own = reinterpret_cast<float4*>(totals_[token]) + lane();
      float4 parts[Segments::kMost] = {};
#pragma unroll
      for (int i = 0; i < Segments::kMost; ++i) {
        if (i < gridDim.y) parts[i] = *cooperative_groups::this_cluster().map_shared_rank(own, i);
      }
      float4 sum = {};
      for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      const float logits[] = {sum.x + bias[0], sum.y + bias[1], sum.z + bias[2], sum.w + bias[3]};
      store_run<float>(step.out, first_token + token, expert, logits, count);
    }
  }

  union {
    Stage stages_[kStages];
    float totals_[kTokens][kExperts + 8];  // the padding keeps a warp's stores off each other's banks
  };
  StageRing ring_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads) logits_kernel(const __grid_constant__ LogitsJob job) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block*>(shared_memory)->run(job);
}

template <int kTeams>
void launch_logits(const Run& run, const Logits& step, bool split) {
  using Block = LogitsBlock<__half, kTeams>;
  const LogitsJob job{make_map({step.x}, 1, Block::kTokens), make_map({step.router}, 1, kExperts), step,
                      Segments(step.x.columns), static_cast<int>(ceil_div(step.out.columns, kExperts))};
  Grid grid{blocks_for(job.expert_tiles * ceil_div(step.out.rows, Block::kTokens)), Block::kThreads, sizeof(Block)};
  if (split) grid.blocks.y = grid.cluster_height = job.segments.count;
  const bool half = step.x.dtype == DType::kFloat16;
  launch(run, half ? logits_kernel<Block> : logits_kernel<LogitsBlock<__nv_bfloat16, kTeams>>, grid, job);
}

}  // namespace

void Hopper::logits(Run& run, const Logits& step) const {
  const bool fits = step.x.dtype == step.router.dtype && step.x.dtype != DType::kFloat32 && can_map({step.x}, 1) &&
                    can_map({step.router}, 1);
  const int multiprocessors = device_facts(run.device()).multiprocessors;
  const int64_t size = step.out.rows * step.out.columns;
  const auto tiles_of = [&](int teams) {
    return ceil_div(step.out.columns, kExperts) * ceil_div(step.out.rows, teams * kMmaRows);
  };
  // A split pays for enough work while all its clusters run at once, which they cannot on the whole GPU. Whole tiles
  // pay once the logits would fill a third of the GPU, or the tiles two thirds.
  const int most_clusters = multiprocessors * 3 / 4 / Segments::kMost;
  const bool split = tiles_of(2) <= most_clusters && size * step.x.columns >= kLeastTermsToSplit * multiprocessors;
  const bool whole = 3 * size >= kExperts * kMmaRows * multiprocessors || 3 * tiles_of(1) >= 2 * multiprocessors;
  // A dry run asks for the portable kernels' workspace, which then serves for any alignment.
  if (run.dry() || !fits || !(split || whole)) return Portable::logits(run, step);
  const bool one_team = tiles_of(1) <= (split ? most_clusters : multiprocessors);
  (one_team ? launch_logits<1> : launch_logits<2>)(run, step, split);
}

}  // namespace moesaic::cuda::sm90
