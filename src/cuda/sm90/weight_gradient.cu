// The weight gradient as a persistent kernel. A tile is 128 x 256 of one expert's gradient, summed over all of that
// expert's rows by one block, so the order in which blocks draw tiles cannot change the bits.
//
//   rows that follow each other ----TMA-----+
//                                           +--> ring of stages --wgmma--> sums --stmatrix, TMA--> gradient
//   gathered rows, and the last --cp.async--+
//
// A first launch lists the experts, busiest first, so that no long tile starts late.
// Warp 0      draws tiles ahead of time, and tells the other warps.
// Warps 1-3   fill stages. An expert's last stage is padded with zeros, since the rows after it may hold anything.
// Math teams  multiply 64 rows of the tile each, and free a stage once its multiplies have retired.
// Blocks never wait for each other.
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/async_copy.cuh"
#include "cuda/sm90/hopper.h"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/weight_gradient.cuh"

namespace moesaic::cuda::sm90 {
namespace {

// Operands are held in strips of kLineSize columns.
constexpr int kTeams = 2;
constexpr int kRightStrips = 4;
constexpr int kDepth = 64;
constexpr int kStages = 4;
constexpr int kWorkSlots = 2;
constexpr int kStripBytes = kDepth * kLineBytes;
constexpr int kLoadingWarps = 3;
constexpr int kMathWarps = kTeams * 4;
constexpr int kWarpRows = 16;
constexpr int kThreads = (1 + kLoadingWarps + kMathWarps) * kWarpSize;
constexpr int kListingThreads = 512;

struct alignas(16) ExpertRows {
  int32_t expert;
  int32_t begin;
  int32_t end;
};

struct GradientJob {
  CUtensorMap left_map;  // of an operand without slots
  CUtensorMap right_map;
  CUtensorMap out_map;  // of a 16-bit gradient
  WeightGradient step;
  GradientTiles tiles;
  ExpertRows* experts;
  uint32_t* tickets;
};

struct GradientWork {
  ExpertRows rows;  // of expert -1 after the last tile
  int32_t first_row;
  int32_t first_column;

  // An empty expert multiplies one slice of zeros.
  [[nodiscard]] __device__ __forceinline__ int slices() const {
    return max(ceil_div(rows.end - rows.begin, kMmaDepth), 1);
  }
};

// Each block puts its own kListingThreads experts in order.
__global__ void __launch_bounds__(kListingThreads)
    list_experts(const int32_t* offsets, int experts, ExpertRows* list, uint32_t* tickets) {
  __shared__ int32_t sizes[kListingThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int first = static_cast<int>(blockIdx.x) * kListingThreads;
  const int count = min(experts - first, kListingThreads);
  await_previous_kernel();
  if (first + thread == 0) *tickets = 0;
  ExpertRows own{first + thread};
  if (thread < count) own = {own.expert, offsets[own.expert], offsets[own.expert + 1]};
  const int32_t size = sizes[thread] = own.end - own.begin;
  __syncthreads();
  if (thread >= count) return;
  int ahead = 0;
#pragma unroll 16
  for (int other = 0; other < count; ++other) ahead += sizes[other] > size - (other < thread);
  list[first + ahead] = own;
}

// Loads one operand of a tile: up to kStrips strips from `first_column` on. What a stage holds past the operand's last
// column reaches no sum that is stored.
template <int kStrips>
class StripLoader {
 public:
  __device__ __forceinline__ StripLoader(const RowSource& source, const CUtensorMap& map, const ExpertRows& rows,
                                         int first_column)
      : source_(source),
        map_(map),
        sources_(source, rows.begin, rows.end),
        end_(rows.end),
        first_column_(first_column),
        columns_(static_cast<int>(source.matrix.columns) - first_column) {}

  template <class StageRing>
  __device__ __forceinline__ void load(char* strips, int row, int warp, StageRing& ring,
                                       typename StageRing::Cursor at) {
    sources_.advance();
    if (source_.slots != nullptr || end_ - row < kDepth) return copy_rows(shared_address(strips), end_ - row, warp);
    // Each operand has its own warp to issue boxes.
    if (warp == (kStrips == kRightStrips ? 1 : 2) && lane() == 0) {
      const int count = min(ceil_div(columns_, kLineSize), kStrips);
      uint64_t* barrier = ring.expect(at, count * kStripBytes);
#pragma unroll 1
      for (int strip = 0; strip < count; ++strip) {
        cute::SM90_TMA_LOAD_3D::copy(&map_, barrier, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                     strips + strip * kStripBytes, first_column_ + strip * kLineSize, row, 0);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kPieces = kLineBytes / kVectorBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kPieces;

  __device__ __forceinline__ void copy_rows(uint32_t strips, int rows, int warp) const {
    const int piece = lane() % kPieces;
    const char* column =
        static_cast<const char*>(source_.matrix.data) + int64_t{first_column_} * 2 + piece * kVectorBytes;
    const auto row_bytes = static_cast<uint32_t>(source_.matrix.row_stride * 2);
#pragma unroll
    for (int turn = 0; turn < ceil_div(kDepth, kLoadingWarps * kRowsAtOnce); ++turn) {
      const int first = (turn * kLoadingWarps + warp) * kRowsAtOnce;
      if (first >= kDepth) break;
      const int row = first + lane() / kPieces;
      const char* source = column + uint64_t{sources_.at(first, lane() / kPieces)} * row_bytes;
      const uint32_t target = strips + row * kLineBytes + (piece ^ row % 8) * kVectorBytes;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        copy_async(target + strip * kStripBytes, source + strip * kLineBytes,
                   row < rows && strip * kLineSize + piece * 8 < columns_);
      }
    }
  }

  const RowSource& source_;
  const CUtensorMap& map_;
  SourceRows<kDepth, 2> sources_;
  int end_;
  int first_column_;
  int columns_;
};

template <class Element>
class GradientBlock {
 public:
  __device__ __forceinline__ void run(const GradientJob& job) {
    const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
    if (warp == 0) {
      stage_ring_.initialise(kLoadingWarps * kWarpSize, kMathWarps);
      work_ring_.initialise(1, kLoadingWarps + kMathWarps);
    }
    __syncthreads();
    await_previous_kernel();
    if (warp > kLoadingWarps) {
      compute(job, warp - 1 - kLoadingWarps);
    } else if (warp > 0) {
      load(job, warp - 1);
    } else if (lane() == 0) {
      draw_tiles(job);
    }
  }

 private:
  using StageRing = Ring<kStages>;
  using WorkRing = Ring<kWorkSlots>;
  using Sums = float[kRightStrips * kLineSize / 2];

  struct Stage {
    alignas(1024) char left[kTeams * kStripBytes];
    char right[kRightStrips * kStripBytes];
  };

  __device__ __forceinline__ void draw_tiles(const GradientJob& job) {
    const auto per_expert = static_cast<uint32_t>(job.tiles.count());
    WorkRing::Cursor at;
    for (uint32_t ticket = blockIdx.x;; ticket = gridDim.x + atomicAdd(job.tickets, 1)) {
      const bool exists = ticket / per_expert < job.step.experts;
      const uint2 tile = job.tiles[ticket % per_expert];
      works_[at.slot] = {exists ? job.experts[ticket / per_expert] : ExpertRows{-1},
                         static_cast<int32_t>(tile.y) * kTeams * kLineSize,
                         static_cast<int32_t>(tile.x) * kRightStrips * kLineSize};
      work_ring_.filled(at);
      if (!exists) return;
      at.advance();
      work_ring_.await_free(at);
    }
  }

  __device__ __forceinline__ GradientWork next_work(WorkRing::Cursor& at) {
    work_ring_.await_full(at);
    const GradientWork work = works_[at.slot];
    __syncwarp();
    work_ring_.drained(at.slot);
    at.advance();
    return work;
  }

  __device__ __forceinline__ void load(const GradientJob& job, int warp) {
    WorkRing::Cursor work_at;
    StageRing::Cursor at;
    for (GradientWork work = next_work(work_at); work.rows.expert >= 0; work = next_work(work_at)) {
      StripLoader<kTeams> left(job.step.left, job.left_map, work.rows, work.first_row);
      StripLoader<kRightStrips> right(job.step.right, job.right_map, work.rows, work.first_column);
      int row = work.rows.begin;
#pragma unroll 1
      do {
        stage_ring_.await_free(at);
        left.load(stages_[at.slot].left, row, warp, stage_ring_, at);
        right.load(stages_[at.slot].right, row, warp, stage_ring_, at);
        stage_ring_.filled_by_copies(at);
        at.advance();
        row += kDepth;
      } while (row < work.rows.end);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Multiplies at the least width that holds `columns` columns.
  template <int kWidth>
  __device__ __forceinline__ void multiply(Sums& sums, int columns, int slices, int team, StageRing::Cursor& at) {
    if constexpr (kWidth > kLineSize) {
      if (columns <= kWidth - kLineSize) return multiply<kWidth - kLineSize>(sums, columns, slices, team, at);
    }
    constexpr int kSlices = kDepth / kMmaDepth;
    constexpr int kStep = kDescriptorStep<Major::MN>;
    int previous = 0;
    int done = 0;
#pragma unroll 1
    do {
      stage_ring_.await_full(at);
      uint64_t left = describe(stages_[at.slot].left + team * kStripBytes);
      uint64_t right = describe(stages_[at.slot].right, kStripBytes);
      const int first = done;
      const int last = min(done + kSlices, slices);
#pragma unroll 1
      do {
        cute::warpgroup_arrive();
        Wgmma<Element, kWidth, Major::MN, Major::MN>::run(sums, left, right, done > 0);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (done == first && done > 0) stage_ring_.drained(previous);
        left += kStep;
        right += kStep;
      } while (++done < last);
      previous = at.slot;
      at.advance();
    } while (done < slices);
    cute::warpgroup_wait<0>();
    stage_ring_.drained(previous);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) cute::warpgroup_fence_operand(sums[i]);
  }

  // Each warp sends its rows a strip at a time, through two buffers of its own.
  __device__ __forceinline__ void store_rounded(const Sums& sums, const GradientJob& job, const GradientWork& work,
                                                int warp) {
#pragma unroll
    for (int strip = 0; strip < kRightStrips; ++strip) {
      const int column = work.first_column + strip * kLineSize;
      auto& buffer = staging_[warp][strip % 2];
      cute::tma_store_wait<1>();
      __syncwarp();
#pragma unroll
      for (int piece = 0; piece < kLineSize / 8; piece += 2) {
        const float* s = sums + strip * kLineSize / 2 + piece * 4;
        cute::SM90_U32x4_STSM_N::copy(pack_pair<Element>(s[0], s[1]), pack_pair<Element>(s[2], s[3]),
                                      pack_pair<Element>(s[4], s[5]), pack_pair<Element>(s[6], s[7]),
                                      buffer[lane() % kWarpRows][(piece + lane() / kWarpRows) ^ lane() % 8]);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane() == 0)
        cute::SM90_TMA_STORE_3D::copy(&job.out_map, buffer, column, work.first_row + warp * kWarpRows,
                                      work.rows.expert);
      cute::tma_store_arrive();
    }
  }

  static __device__ __forceinline__ void store_floats(const Sums& sums, const WeightGradient& step,
                                                      const GradientWork& work, int warp) {
    constexpr int kBatch = 8;
    const Matrix out = step.out[work.rows.expert];
    const int column = work.first_column + lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = work.first_row + warp * kWarpRows + half * 8 + lane() / 4;
      const int columns = row < out.rows ? static_cast<int>(out.columns) - column : 0;
      auto* pairs = reinterpret_cast<float2*>(out.row<float>(row) + column);
#pragma unroll
      for (int first = 0; first < kRightStrips * kLineSize / 8; first += kBatch) {
        float2 old[kBatch];
#pragma unroll
        for (int i = first; i < first + kBatch; ++i) {
          old[i - first] = step.accumulate && 8 * i < columns ? __ldcs(pairs + 4 * i) : float2{};
        }
#pragma unroll
        for (int i = first; i < first + kBatch; ++i) {
          const float* s = sums + 4 * i + 2 * half;
          if (8 * i < columns) __stcs(pairs + 4 * i, {old[i - first].x + s[0], old[i - first].y + s[1]});
        }
      }
    }
  }

  __device__ __forceinline__ void compute(const GradientJob& job, int warp) {
    const Matrix& out = job.step.out.first;
    WorkRing::Cursor work_at;
    StageRing::Cursor at;
    Sums sums = {};
    for (GradientWork work = next_work(work_at); work.rows.expert >= 0; work = next_work(work_at)) {
      multiply<kRightStrips * kLineSize>(sums, static_cast<int>(out.columns) - work.first_column, work.slices(),
                                         warp / 4, at);
      if (out.dtype == DType::kFloat32) {
        store_floats(sums, job.step, work, warp);
      } else {
        store_rounded(sums, job, work, warp);
      }
    }
    cute::tma_store_wait<0>();
  }

  Stage stages_[kStages];
  cute::uint128_t staging_[kMathWarps][2][kWarpRows][kLineBytes / kVectorBytes];
  StageRing stage_ring_;
  WorkRing work_ring_;
  GradientWork works_[kWorkSlots];
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1) weight_gradient_kernel(const __grid_constant__ GradientJob job) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<GradientBlock<Element>*>(shared_memory)->run(job);
}

bool fits_kernel(const RowSource& source) {
  const Matrix& matrix = source.matrix;
  return matrix.dtype != DType::kFloat32 && can_map({matrix}, 1) && matrix.row_stride <= INT32_MAX;
}

}  // namespace

void Hopper::weight_gradient(Run& run, const WeightGradient& step) const {
  auto* experts = run.take<ExpertRows>(step.experts);
  auto* tickets = run.take<uint32_t>(1);
  if (run.dry()) return;
  if (!fits_kernel(step.left) || !fits_kernel(step.right) || !can_map(step.out, step.experts)) {
    return Portable::weight_gradient(run, step);
  }
  GradientJob job{.step = step,
                  .tiles = {step.out.first, kTeams * kLineSize, kRightStrips * kLineSize},
                  .experts = experts,
                  .tickets = tickets};
  if (step.left.slots == nullptr) job.left_map = make_map({step.left.matrix}, 1, kDepth);
  if (step.right.slots == nullptr) job.right_map = make_map({step.right.matrix}, 1, kDepth);
  if (step.out.first.dtype != DType::kFloat32) job.out_map = make_map(step.out, step.experts, kWarpRows);

  launch(run, list_experts, {blocks_for(step.experts, kListingThreads), kListingThreads}, step.offsets, step.experts,
         experts, tickets);
  const unsigned tiles = blocks_for(step.experts * job.tiles.count()).x;
  const Grid grid{std::min<unsigned>(tiles, device_facts(run.device()).multiprocessors), kThreads,
                  sizeof(GradientBlock<__half>)};
  const bool half = step.left.matrix.dtype == DType::kFloat16;
  launch(run, half ? weight_gradient_kernel<__half> : weight_gradient_kernel<__nv_bfloat16>, grid, job);
}

}  // namespace moesaic::cuda::sm90
