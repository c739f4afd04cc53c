// Brings a tile's token rows into the pipeline: by TMA if they follow each other, and by cp.async if they are gathered.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/element.cuh"
#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

// The row of gemm.in that a row of the product reads. `slots` stands in for gemm.slots.
__device__ __forceinline__ uint32_t source_row(const Pass& pass, const int32_t* slots, int row) {
  return slots != nullptr ? slots[row] / pass.by_top_k : row;
}

// A stage's scales are ordered so that a math thread's four, of every 16 tokens, are one vector.
__device__ __forceinline__ unsigned scale_place(unsigned token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// Rows of a stage past the tile's own keep what they held. No sum of theirs is stored.
// Rows are copied in the form that they have, and FP8 rows with their scales.
template <class Tile, RowForm kForm = RowForm::kPlain>
class TokenLoader {
 public:
  static constexpr RowForm kStoredForm = kForm;
  static constexpr bool kFp8 = kForm == RowForm::kFp8;
  static constexpr int kElementBytes = kFp8 ? 1 : 2;
  static constexpr int kLines = Tile::kDepth * kElementBytes / kLineBytes;
  static constexpr bool kWide = Tile::kTokens > 32;
  static constexpr int kThreads = 3 * kWarpSize;
  static constexpr int kTurnTakers = kWide ? 1 : kThreads / kWarpSize;  // with few tokens, one warp fills a stage
  static constexpr int kArrivals = kThreads / kTurnTakers;
  static constexpr int kBoxRows = kWide ? 32 : 0;

  struct Stage {
    alignas(1024) char lines[kLines][Tile::kTokens * kLineBytes];
  };
  using Scales = std::array<float, kFp8 ? Tile::kTokens : 0>;

  // `slots` is as in Gemm.
  __device__ __forceinline__ TokenLoader(const Pass& pass, const Work& work, const int32_t* slots, int thread)
      : pass_(pass), first_row_(work.first_row), rows_(work.rows), thread_(thread % kArrivals) {
    if constexpr (kFp8) {
#pragma unroll
      for (int turn = 0; turn < kScaleTurns; ++turn) {
        scale_sources_[turn] = source_row(pass, slots, first_row_ + min(turn * kThreads + thread, rows_ - 1));
      }
    }
    if (kWide && pass.maps_input) return;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row_ + min(turn * kRowsPerTurn + thread_ / kPieces, rows_ - 1);
      sources_[turn] = slots != nullptr ? slots[row] : row;
    }
    if (slots == nullptr) return;
#pragma unroll
    for (uint32_t& source : sources_) source = static_cast<int32_t>(source) / pass.by_top_k;
  }

  template <class Ring, class Turn>
  __device__ __forceinline__ void load_all(Stage* stages, Scales* scales, Ring& ring, Turn& at) const {
    if (kWide && pass_.maps_input) {
      ptx::fence_proxy_async(ptx::space_global);  // other blocks wrote these rows with plain stores
      each_step(scales, ring, at, [&](int input) { load_boxes(stages[at.slot], input, ring, at); });
    } else {
      const Matrix in = pass_.gemm.in;
      each_step(scales, ring, at, [&](int input) { copy_rows(stages[at.slot], input, in); });
    }
  }

 private:
  static constexpr int kPieces = kLineBytes / kVectorBytes;
  static constexpr int kRowsPerTurn = kArrivals / kPieces;
  static constexpr int kTurns = ceil_div(Tile::kTokens, kRowsPerTurn);
  static constexpr int kScaleTurns = ceil_div(Tile::kTokens, kThreads);
  static constexpr int kLineInputs = kLineBytes / kElementBytes;

  template <class Ring, class Turn, class Load>
  __device__ __forceinline__ void each_step(Scales* scales, Ring& ring, Turn& at, Load load) const {
    const int steps = pass_.steps;
#pragma unroll 1
    for (; at.step < steps; at.next()) {
      ring.await_free(at);
      load(at.step * Tile::kDepth);
      if constexpr (kFp8) copy_scales(scales[at.slot], at.step);
      ring.filled_by_copies(at);
    }
  }

  template <class Ring>
  __device__ __forceinline__ void load_boxes(Stage& stage, int input, Ring& ring, typename Ring::Cursor at) const {
    if constexpr (kWide) {
      if (thread_ >= kWarpSize || !cute::elect_one_sync()) return;
      uint64_t* barrier = ring.expect(at, round_up(rows_, kBoxRows) * kLines * kLineBytes);
#pragma unroll 1
      for (int row = 0; row < rows_; row += kBoxRows) {
#pragma unroll
        for (int line = 0; line < kLines; ++line) {
          cute::SM90_TMA_LOAD_3D::copy(
              &pass_.input_map, barrier, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
              stage.lines[line] + row * kLineBytes, input + line * kLineInputs, first_row_ + row, 0);
        }
      }
    }
  }

  __device__ __forceinline__ void copy_rows(Stage& stage, int input, const Matrix& in) const {
    static_assert(kRowsPerTurn % 8 == 4, "the swizzle of a thread's rows must alternate between two values");
    const int piece = thread_ % kPieces;
    const int row = thread_ / kPieces;
    const uint32_t target = shared_address(stage.lines[0]) + row * kLineBytes + (piece ^ row % 8) * kVectorBytes;
    const auto row_bytes = static_cast<uint32_t>(in.row_stride * kElementBytes);
    const char* starts[kLines];
    int sizes[kLines];  // past the end of a row the copy writes zeros
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const int column = input + line * kLineInputs + piece * kVectorBytes / kElementBytes;
      sizes[line] = column < in.columns ? kVectorBytes : 0;
      starts[line] = static_cast<const char*>(in.data) + (column < in.columns ? int64_t{column} * kElementBytes : 0);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn % 4 == 2 && turn * kRowsPerTurn >= rows_) break;
      if (turn * kRowsPerTurn >= rows_ - row) continue;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t offset = line * sizeof(stage.lines[0]) + turn * kRowsPerTurn * kLineBytes;
        // The address is computed inside, or the compiler keeps all of them in registers and spills.
        asm volatile(
            "{ .reg .u64 source; mad.wide.u32 source, %2, %3, %1;"
            "  cp.async.cg.shared.global.L2::256B [%0], [source], 16, %4; }" ::"r"((target ^ turn % 2 * 64) + offset),
            "l"(starts[line]), "r"(sources_[turn]), "r"(row_bytes), "r"(sizes[line])
            : "memory");
      }
    }
  }

  __device__ __forceinline__ void copy_scales(Scales& scales, int step) const {
    static_assert(kTurnTakers == 1, "all the threads share each stage's scales");
#pragma unroll
    for (int turn = 0; turn < kScaleTurns; ++turn) {
      const int token = turn * kThreads + thread_;
      if (token >= rows_) continue;
      __pipeline_memcpy_async(&scales[scale_place(token)], pass_.input_scales.row<float>(scale_sources_[turn]) + step,
                              sizeof(float));
    }
  }

  const Pass& pass_;
  int first_row_;
  int rows_;
  int thread_;  // among those that share a stage
  uint32_t sources_[kTurns];
  uint32_t scale_sources_[kScaleTurns];
};

}  // namespace moesaic::cuda::sm90
