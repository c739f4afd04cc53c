// The persistent kernel: one or two grouped products, as tiles drawn from one queue (queue.cuh).
//
// Weights are the 64-row operand of wgmma and tokens are its N dimension, whose width each tile picks. An expert with
// 37 rows thus pays for 48, and a token's sums are made in the same order under every tile and in every batch.
//
//   weights ------TMA------+
//                          +--> ring of stages --wgmma--> sums --> epilogue.cuh --> output rows
//   token rows --cp.async--+
//
// Warp 0       draws tiles, tells the other warps, and loads weights. It never waits for another block.
// Token warps  load token rows. In the second pass they first wait for the tiles that wrote them.
// Math teams   multiply, free each stage once its multiplies have retired, store, and count the tile as stored.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/small_batch.cuh"
#include "cuda/sm90/token_loader.cuh"

namespace moesaic::cuda::sm90 {

// `Weights` is a policy like PlainWeights, which also names the element type and the tile.
template <class Weights>
class Block {
 public:
  using Element = typename Weights::Element;
  using Tile = typename Weights::Tile;
  using Tokens = TokenLoader<Tile>;
  static constexpr int kThreads = kWarpgroupSize + Tile::kMathThreads;
  static constexpr bool kLarge = Tile::kSlabs * Tile::kTokens > 128;
  static constexpr bool kTakesSmall = !kLarge;

  __device__ __forceinline__ void run(const Job& job) {
    const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
    if (warp == 1) initialise(job);
    await_previous_kernel();
    uint32_t ticket = 0;
    if (warp == 0) {
      ticket = open_queue(job);
    } else if constexpr (kTakesSmall) {
      if (job.is_small) tables_.fill(job.small, threadIdx.x - kWarpSize, kThreads - kWarpSize);
    }
    __syncthreads();

    if (warp < 4) {
      if constexpr (kLarge) cutlass::arch::warpgroup_reg_dealloc<72>();
      if (warp == 0) {
        load_weights(job, ticket);
      } else if (warp <= Tokens::kThreads / kWarpSize) {
        load_tokens(job);
      }
    } else {
      if constexpr (kLarge) cutlass::arch::warpgroup_reg_alloc<216>();
      compute(job, warp / 4 - 1);
    }
  }

 private:
  static constexpr int kWorkSlots = 4;
  using StageRing = Ring<Tile::kStages>;
  using WorkRing = Ring<kWorkSlots>;
  struct NoTables {};

  __device__ __forceinline__ void initialise(const Job& job) {
    stage_ring_.initialise(1 + Tokens::kThreads, Tile::kMathThreads / kWarpSize);
    work_ring_.initialise(1, (Tokens::kThreads + Tile::kMathThreads) / kWarpSize);
    if (lane() >= job.pass_count) return;
    cute::prefetch_tma_descriptor(&job.passes[lane()].weight_map);
    if (job.passes[lane()].maps_input) cute::prefetch_tma_descriptor(&job.passes[lane()].input_map);
  }

  __device__ __forceinline__ Work next_work(typename WorkRing::Cursor& at) {
    work_ring_.await_full(at);
    const Work work = works_[at.slot];
    __syncwarp();
    work_ring_.drained(at.slot);
    at.advance();
    return work;
  }

  __device__ __forceinline__ RowRanges row_ranges(const Job& job) {
    if constexpr (kTakesSmall) {
      if (job.is_small) return tables_.list_experts(job.small);
    }
    return {job.passes[0].gemm.experts, job.passes[0].gemm.offsets, nullptr};
  }

  __device__ __forceinline__ void load_weights(const Job& job, uint32_t ticket) {
    TileFinder<Tile::kTokens> finder(job, row_ranges(job));
    typename WorkRing::Cursor work_at;
    typename StageRing::Cursor at;
    while (true) {
      const Work work = finder.find(ticket);
      if (lane() == 0) {
        work_ring_.await_free(work_at);
        works_[work_at.slot] = work;
        work_ring_.filled(work_at);
        work_at.advance();
        if (work.rows == 0) {
          close_queue(job, ticket, finder.tiles());
        } else {
          ticket = load_tile(job, work, at);
        }
      }
      if (work.rows == 0) return;
      ticket = __shfl_sync(kAllLanes, ticket, 0);
    }
  }

  // Returns the next ticket, drawn just early enough to arrive in time: any earlier, and blocks would hoard tiles.
  __device__ __forceinline__ uint32_t load_tile(const Job& job, const Work& work, typename StageRing::Cursor& at) {
    const Pass& pass = job.passes[work.pass];
    const typename Weights::Loader loader(pass, work);
    const int steps = pass.steps;
    uint32_t ticket = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      if (step == max(steps - 2, 0)) ticket = draw_ticket(job);
      stage_ring_.await_free(at);
      loader.load(weights_[at.slot], step, stage_ring_.expect(at, loader.bytes()));
      stage_ring_.filled(at);
    }
    return ticket;
  }

  __device__ __forceinline__ void load_tokens(const Job& job) {
    typename WorkRing::Cursor work_at;
    typename StageRing::Cursor at;
    for (Work work = next_work(work_at); work.rows > 0; work = next_work(work_at)) {
      const Pass& pass = job.passes[work.pass];
      const int32_t* slots = pass.gemm.slots;
      if constexpr (kTakesSmall) {
        if (job.is_small && work.pass == 0) slots = tables_.slots();
      }
      const Tokens tokens(pass, work, slots, threadIdx.x - kWarpSize);
      if (work.pass == 1) await_stored(job.counters + work.group, job.passes[0].blocks);
      tokens.load_all(tokens_, stage_ring_, at);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Multiplies at the least width that holds `rows` tokens.
  template <int kWidth>
  __device__ __forceinline__ void multiply(typename Tile::Sums& sums, int rows, int steps, int team,
                                           typename StageRing::Cursor& at) {
    if constexpr (kWidth > 16) {
      if (rows <= kWidth - 16) return multiply<kWidth - 16>(sums, rows, steps, team, at);
    }
    int previous = 0;
    __builtin_assume(steps > 0);  // a path around the loop would make ptxas serialise wgmma
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stage_ring_.await_full(at);
      Weights::template multiply<kWidth>(sums, weights_[at.slot], describe(&tokens_[at.slot]), team, step > 0);
      if (step > 0) stage_ring_.drained(previous);
      previous = at.slot;
    }
    cute::warpgroup_wait<0>();
    stage_ring_.drained(previous);
#pragma unroll
    for (auto& slab : sums) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) cute::warpgroup_fence_operand(slab[i]);
    }
  }

  // For a team whose rows are all past the end of the weights, which leaves the tensor cores to the other.
  __device__ __forceinline__ void sit_out(int steps, typename StageRing::Cursor& at) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stage_ring_.await_full(at);
      __syncwarp();
      stage_ring_.drained(at.slot);
    }
  }

  __device__ __forceinline__ void compute(const Job& job, int team) {
    const int thread = static_cast<int>(threadIdx.x) - kWarpgroupSize;
    Epilogue<Element, Tile> epilogue(staging_, thread);
    typename WorkRing::Cursor work_at;
    typename StageRing::Cursor at;
    typename Tile::Sums sums = {};  // one array for all widths; left uninitialised, ptxas serialises wgmma
    uint32_t last_pass_tiles = 0;
    Work work = next_work(work_at);
    for (; work.rows > 0; work = next_work(work_at)) {
      const Pass& pass = job.passes[work.pass];
      epilogue.prefetch(pass.gemm, work);
      if (team == 0 || Tile::output_of(pass.gemm, work.block, team * Tile::kSlabs * kMmaRows) >= 0) {
        multiply<Tile::kTokens>(sums, work.rows, pass.steps, team, at);
      } else {
        sit_out(pass.steps, at);
      }
      epilogue.store(sums, pass.gemm, work);
      if (work.pass + 1 < job.pass_count) {
        publish(job.counters + work.group, 1, thread);
      } else {
        ++last_pass_tiles;
      }
    }
    if constexpr (kTakesSmall) {
      if (!job.is_small) return;
      if (last_pass_tiles > 0) publish(job.counters + job.counter_count - 1, last_pass_tiles, thread);
      tables_.template combine<Element>(job, work.group, thread, Tile::kMathThreads);
    }
  }

  static __device__ __forceinline__ void publish(uint32_t* counter, uint32_t tiles, int thread) {
    sync_threads(kMathBarrier, Tile::kMathThreads);
    if (thread == 0) count_stored(counter, tiles);
    __syncwarp();
  }

  typename Weights::Stage weights_[Tile::kStages];
  typename Tokens::Stage tokens_[Tile::kStages];
  typename Epilogue<Element, Tile>::Staging staging_;
  StageRing stage_ring_;
  WorkRing work_ring_;
  Work works_[kWorkSlots];
  std::conditional_t<kTakesSmall, SmallBatchTables, NoTables> tables_;
};

template <class Weights>
__global__ __launch_bounds__(Block<Weights>::kThreads, 1) void persistent_gemm(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block<Weights>*>(shared_memory)->run(job);
}

template <class Weights>
constexpr Kernel kernel_for() {
  using B = Block<Weights>;
  static_assert(sizeof(B) <= 227 * 1024);
  return {B::Tile::kRows,
          B::Tile::kTokens,
          B::Tile::kDepth,
          Weights::kBoxRows,
          B::Tokens::kBoxRows,
          B::kTakesSmall,
          [](const Run& run, const Job& job, int blocks) {
            launch(run, persistent_gemm<Weights>, {dim3(blocks), B::kThreads, sizeof(B)}, job);
          }};
}

}  // namespace moesaic::cuda::sm90
