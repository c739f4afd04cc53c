// The persistent kernel: one or two grouped products, as tiles drawn from one queue (queue.cuh).
//
// Weights are the 64-row operand of wgmma and tokens are its N dimension, whose width each tile picks. An expert with
// 37 rows thus pays for 48, and a token's sums are made in the same order under every tile and in every batch.
// Only swapped_fp8_weights.cuh has the operands the other way round.
//
//   weights ------TMA------+
//                          +--> ring of stages --wgmma--> sums --> epilogue.cuh --> output rows
//   token rows --cp.async--+
//
// Warp 0       draws tiles, tells the other warps, and loads weights, even those whose rows are not ready.
// Token warps  load token rows. In the second pass they first wait for the tiles that wrote them.
// Scale warps  load the scales of weights that are decoded in registers.
// Math teams   multiply, free each stage once its multiplies have retired, store, and count the tile as stored.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_desc.hpp>

#include "cuda/sm90/row_terms.cuh"
#include "cuda/sm90/small_batch.cuh"

namespace moesaic::cuda::sm90 {

inline constexpr int kMostSharedBytes = 227 * 1024;

// A `Weights` policy (plain_weights.cuh, decoded_weights.cuh, fp8_weights.cuh, swapped_fp8_weights.cuh) has:
//   Element, Tile   the type of the rows, and a TileShape
//   Loader, Tokens  a WeightLoader, and the class that loads token rows
//   Scales          what a stage holds besides. Either Tokens fills it, or kScaleThreads threads of BlockScales.
//   Output          the epilogue, which knows how the teams share a tile
//   kFormat         and kSumFactor, by which the finished sums are multiplied
//   Multiplier      made by each math thread for each tile, with multiply() for each stage
template <class Weights>
class Block {
 public:
  using Element = typename Weights::Element;
  using Tile = typename Weights::Tile;
  using Tokens = typename Weights::Tokens;
  static constexpr int kScaleWarps = Weights::kScaleThreads / kWarpSize;
  static constexpr bool kLarge = Tile::kSlabs * Tile::kTokens > 128;
  static constexpr bool kTakesSmall = !kLarge;
  // Some may have no work but to route a small batch, where each token needs a warp.
  static constexpr int kLoadThreads =
      std::max(round_up(kWarpSize + Tokens::kThreads + Weights::kScaleThreads, kWarpgroupSize),
               kTakesSmall ? 16 * kWarpSize - Tile::kMathThreads : 0);
  static constexpr int kThreads = kLoadThreads + Tile::kMathThreads;

  __device__ __forceinline__ void run(const Job& job) {
    const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp == 1) initialise(job);
    if (warp > 1) touch_parameters(job, warp - 2);
    if (kTakesSmall && warp == 0 && job.is_small) SmallBatchTables::prefetch(job);
    await_previous_kernel();
    uint32_t ticket = 0;
    if (warp == 0) {
      ticket = open_queue(job);
      clears_ = ticket == 0;
    }
    if constexpr (kTakesSmall) {
      constexpr int kWarps = kThreads / kWarpSize;
      if (job.is_small) tables_.fill(job.small, (warp + kWarps - 1) % kWarps, kWarps);
    }
    __syncthreads();

    if (warp < kLoadThreads / kWarpSize) {
      if constexpr (kLarge) cutlass::arch::warpgroup_reg_dealloc<kLoadRegisters>();
      if (warp == 0) {
        load_weights(job, ticket);
      } else if (warp <= Tokens::kThreads / kWarpSize) {
        load_tokens(job);
      } else if constexpr (kScaleWarps > 0) {
        if (warp <= Tokens::kThreads / kWarpSize + kScaleWarps) load_scales(job);
      }
    } else {
      if constexpr (kLarge) cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
      compute(job, (warp - kLoadThreads / kWarpSize) / 4);
    }
  }

 private:
  static constexpr int kWorkSlots = 6;
  // A large tile's sums need more than an equal share of the registers.
  static constexpr int kLoadRegisters = kScaleWarps > 0 ? 48 : Tokens::kStoredForm == RowForm::kPlain ? 72 : 56;
  static constexpr int kMathRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - kLoadThreads * kLoadRegisters) / Tile::kMathThreads / 8 * 8;

  struct NoTables {};
  using Tables = std::conditional_t<kTakesSmall, SmallBatchTables, NoTables>;
  using Output = typename Weights::Output;
  static constexpr int kStageBytes =
      sizeof(typename Weights::Loader::Stage) + sizeof(typename Tokens::Stage) + sizeof(typename Weights::Scales);
  static constexpr int kOtherBytes = sizeof(typename Output::Staging) + sizeof(Tables) + 512;
  static constexpr int kStages = std::min(14, (kMostSharedBytes - kOtherBytes) / kStageBytes);
  using StageRing = Ring<kStages>;
  using WorkRing = Ring<kWorkSlots>;

  __device__ __forceinline__ void initialise(const Job& job) {
    stage_ring_.initialise(1 + Tokens::kArrivals + (kScaleWarps > 0 ? kArrivalsOfWarp : 0),
                           Tile::kMathThreads / kWarpSize);
    work_ring_.initialise(1, (Tokens::kThreads + Tile::kMathThreads) / kWarpSize + kScaleWarps);
    if (lane() >= job.pass_count) return;
    cute::prefetch_tma_descriptor(&job.passes[lane()].weight_map);
    if (job.passes[lane()].maps_input) cute::prefetch_tma_descriptor(&job.passes[lane()].input_map);
  }

  // The job spans dozens of lines of the constant cache. Their misses overlap here, and would otherwise come one after
  // another on the way to the first load.
  static __device__ __forceinline__ void touch_parameters(const Job& job, int warp) {
    constexpr int kLine = 64 / sizeof(uint32_t);
    constexpr int kWarps = kThreads / kWarpSize - 2;
    constexpr int kLines = sizeof(Job) / 64;
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kLines; i += kWarps)
      any |= reinterpret_cast<const uint32_t*>(&job)[min(i + warp, kLines - 1) * kLine];
    if (any == static_cast<uint32_t>(kQueueStamp)) __nanosleep(0);  // a use, so that the loads stay
  }

  // Calls `visit` for each tile of this block, and returns the entry that ends them. A tile's entry stays in shared
  // memory meanwhile, which saves registers.
  template <class Visit>
  __device__ __forceinline__ const Work& each_tile(Visit visit) {
    for (typename WorkRing::Cursor at;; at.advance()) {
      work_ring_.await_full(at);
      const Work& work = works_[at.slot];
      if (work.rows == 0) return work;
      visit(work);
      __syncwarp();
      work_ring_.drained(at.slot);
    }
  }

  __device__ __forceinline__ RowRanges row_ranges(const Job& job) {
    if constexpr (kTakesSmall) {
      if (job.is_small) return tables_.list_experts(job.small);
    }
    return {job.passes[0].gemm.experts, job.passes[0].gemm.offsets, nullptr};
  }

  __device__ __forceinline__ void load_weights(const Job& job, uint32_t ticket) {
    TileFinder<Tile::kTokens, Tile::kUnit> finder(job, row_ranges(job));
    typename WorkRing::Cursor work_at;
    typename StageRing::Cursor at;
    Throttle<StageRing> throttle;
    uint32_t second_pass_tiles = 0;
    while (true) {
      const Work work = finder.find(ticket);
      second_pass_tiles += work.pass;
      const bool has_share = work.pass == 1 && second_pass_tiles * gridDim.x >= work.groups * job.passes[1].blocks;
      uint32_t next = 0;
      if (cute::elect_one_sync()) {  // always the same lane
        work_ring_.await_free(work_at);
        works_[work_at.slot] = work;
        work_ring_.filled(work_at);
        work_at.advance();
        if (work.rows == 0) {
          close_queue(job, ticket, finder.tiles());
        } else {
          next = load_tile(job, work, has_share, at, throttle);
        }
      }
      if (work.rows == 0) return;
      ticket = __reduce_max_sync(kAllLanes, next);
    }
  }

  // Returns the next ticket, drawn just early enough to arrive in time: any earlier, and blocks would hoard tiles.
  // A block that idles through the first pass has room for several short tiles of the second. Once it `has_share` of
  // those, it draws no more until their rows have come.
  __device__ __forceinline__ uint32_t load_tile(const Job& job, const Work& work, bool has_share,
                                                typename StageRing::Cursor& at, Throttle<StageRing>& throttle) {
    const Pass& pass = job.passes[work.pass];
    const typename Weights::Loader loader(pass, work);
    const int steps = pass.steps;
    const int in_flight = pass.stages_in_flight;
    const bool holds_back = has_share && steps <= kStages;
    const typename StageRing::Cursor first = at;
    uint32_t ticket = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      if (!holds_back && step == max(steps - 2, 0)) ticket = draw_ticket(job);
      throttle.await_room(stage_ring_, in_flight);
      stage_ring_.await_free(at);
      loader.load(weights_[at.slot], step, stage_ring_.filled_after(at, loader.bytes()));
    }
    if (!holds_back) return ticket;
    stage_ring_.await_full(first);
    return draw_ticket(job);
  }

  __device__ __forceinline__ void load_tokens(const Job& job) {
    typename StageRing::template Turn<Tokens::kTurnTakers> at(threadIdx.x / kWarpSize - 1);
    FirstPass<Tile::kTeams, Tokens::kStoredForm != RowForm::kPlain> first_pass;
    each_tile([&](const Work& work) {
      const Pass& pass = job.passes[work.pass];
      const int32_t* slots = pass.gemm.slots;
      if constexpr (kTakesSmall) {
        if (job.is_small && work.pass == 0) slots = tables_.slots();
      }
      if (threadIdx.x >= Tokens::kThreads) RowTerms<Weights>::prefetch(pass, work);
      const Tokens tokens(pass, work, slots, threadIdx.x - kWarpSize);
      if (work.pass == 1) first_pass.await(job, work);
      __syncwarp();
      if constexpr (kScaleWarps > 0) {
        tokens.load_all(tokens_, nullptr, stage_ring_, at);
      } else {
        tokens.load_all(tokens_, scales_, stage_ring_, at);
      }
      at.step -= pass.steps;
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  __device__ __forceinline__ void load_scales(const Job& job) {
    typename StageRing::template Turn<kScaleWarps> at(threadIdx.x / kWarpSize);
    each_tile([&](const Work& work) {
      const Pass& pass = job.passes[work.pass];
      typename Weights::BlockScales(pass, work).load_all(scales_, stage_ring_, at);
      at.step -= pass.steps;
    });
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(typename Tile::Sums& sums, typename Weights::Multiplier& multiplier,
                                           int steps, typename StageRing::Cursor& at) {
#pragma unroll
    for (auto& slab : sums) fence_sums<Tile::kTokens / 2>(slab);
    int held = 0;                 // the oldest stage that this warp has not freed
    __builtin_assume(steps > 0);  // a path around the loop would make ptxas serialise wgmma
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stage_ring_.await_full(at);
      const auto previous_retired = [&] { stage_ring_.drained(held, step > 0); };
      multiplier.template multiply<kWidth>(sums, weights_[at.slot], describe(&tokens_[at.slot]), scales_[at.slot], step,
                                           previous_retired);
      held = at.slot;
    }
    cute::warpgroup_wait<0>();
    __syncwarp();
    stage_ring_.drained(held);
#pragma unroll
    for (auto& slab : sums) fence_sums<Tile::kTokens / 2>(slab);
  }

  // For a team that has no part in a tile, which leaves the tensor cores to the other.
  __device__ __forceinline__ void sit_out(int steps, typename StageRing::Cursor& at) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stage_ring_.await_full(at);
      __syncwarp();
      stage_ring_.drained(at.slot);
    }
  }

  __device__ __forceinline__ void compute(const Job& job, int team) {
    const int thread = static_cast<int>(threadIdx.x) - kLoadThreads;
    typename StageRing::Cursor at;
    uint32_t last_pass_tiles = 0;
    prepare_counters(job, thread);
    const Work& end = each_tile([&](const Work& work) {
      const Pass& pass = job.passes[uniform(work.pass)];
      at = {uniform(at.slot), static_cast<uint32_t>(uniform(static_cast<int>(at.lap)))};
      const int units = uniform(Output::units_of(pass, work, team));
      typename Tile::Sums sums = {};  // one array for all widths, or ptxas serialises wgmma
      const RowTerms<Weights> terms(pass, work, unhoistable(thread));
      if (units > 0) {
        typename Weights::Multiplier multiplier(pass, work, team, unhoistable(thread));
        const bool is_narrow = Tile::kHalvesUnit && uniform(work.rows) <= Output::kUnit / 2;
        with_constant<Output::kMostUnits + 1, Tile::kHalvesUnit ? 0 : 1>(is_narrow ? 0 : units, [&](auto count) {
          multiply<std::max(count * Output::kUnit, Output::kUnit / 2)>(sums, multiplier, pass.steps, at);
        });
      } else {
        sit_out(pass.steps, at);
      }
      Output(staging_, pass, work, unhoistable(thread)).store(sums, terms, units > 0);
      if (work.pass + 1 < job.pass_count) {
        publish(job.counters + work.group, 1, thread);
      } else {
        ++last_pass_tiles;
      }
    });
    if constexpr (kTakesSmall) {
      if (!job.is_small) return;
      if (last_pass_tiles > 0) publish(job.counters + job.counter_count - 1, last_pass_tiles, thread);
      tables_.template combine<Element>(job, Tile::kTeams * end.group, thread, Tile::kMathThreads);
    }
  }

  // Done by the math threads while the first stage is on its way.
  __device__ __forceinline__ void prepare_counters(const Job& job, int thread) const {
    if (job.counter_count == 0) return;
    if (thread < kWarpSize) clears_ ? clear_counters(job) : await_cleared(job);
    sync_threads(kMathBarrier, Tile::kMathThreads);
  }

  static __device__ __forceinline__ void publish(uint32_t* counter, uint32_t tiles, int thread) {
    sync_team(thread);
    if (thread % kWarpgroupSize == 0) count_stored(counter, tiles);
    __syncwarp();
  }

  typename Weights::Loader::Stage weights_[kStages];
  typename Tokens::Stage tokens_[kStages];
  typename Output::Staging staging_;
  alignas(16) typename Weights::Scales scales_[kStages];
  StageRing stage_ring_;
  WorkRing work_ring_;
  Work works_[kWorkSlots];
  Tables tables_;
  bool clears_;  // whether this block drew ticket 0
};

template <class Weights>
__global__ __launch_bounds__(Block<Weights>::kThreads, 1) void persistent_gemm(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<Block<Weights>*>(shared_memory)->run(job);
}

template <class Weights>
constexpr Kernel kernel_for() {
  using B = Block<Weights>;
  static_assert(sizeof(B) <= kMostSharedBytes);
  return {B::Tile::kRows,
          B::Tile::kRun,
          B::Tile::kTokens,
          B::Tile::kDepth,
          Weights::Loader::kBoxBytes,
          B::Tile::kSlabs == 1,
          B::Tokens::kBoxRows,
          B::Tokens::kStoredForm,
          B::kTakesSmall,
          [](const Run& run, const Job& job, int blocks) {
            launch(run, persistent_gemm<Weights>, {dim3(blocks), B::kThreads, sizeof(B)}, job);
          }};
}

}  // namespace moesaic::cuda::sm90
