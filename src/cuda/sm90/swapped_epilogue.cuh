// Like epilogue.cuh, for sums whose rows are tokens (swapped_fp8_weights.cuh).
//
// A warp has all the tile's outputs for 16 tokens, so it stores them without waiting for any other. A chunk is 8 tokens
// by 128 outputs.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "core/activation.h"
#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/row_terms.cuh"
#include "cuda/sm90/stores.cuh"

namespace moesaic::cuda::sm90 {

template <class Weights>
class SwappedEpilogue {
 public:
  using Element = typename Weights::Element;
  using Tile = typename Weights::Tile;
  using Sums = typename Tile::Sums;

  struct Staging {
    uint4 chunks[Tile::kMathThreads / kWarpSize][8][kFp8Lanes];
    typename RowTerms<Weights>::Terms terms[Tile::kRows];
  };

  // Which part of a tile a team multiplies: its own tokens, if they exist, by this many units of weight rows.
  static constexpr int kUnit = kFp8Group;
  static constexpr int kMostUnits = Tile::kRows / kUnit;
  static __device__ __forceinline__ int units_of(const Pass& pass, const Work& work, int team) {
    return work.rows <= team * kMmaRows ? 0 : Tile::output_of(pass, work.block, kUnit) < 0 ? 1 : 2;
  }

  // The first of a math thread's two tokens, which are 8 apart.
  static __device__ __forceinline__ unsigned token_of(unsigned thread) {
    return thread / kWarpSize * 16 + thread % kWarpSize / 4;
  }

  __device__ __forceinline__ SwappedEpilogue(Staging& staging, const Pass& pass, const Work& work, unsigned thread)
      : staging_(staging), pass_(pass), gemm_(pass.gemm), work_(work), thread_(thread) {}

  __device__ __forceinline__ void store(Sums& sums, const RowTerms<Weights>& terms, bool /*has_sums*/) const {
    if (terms.exist(pass_)) apply(terms, sums);
    if (uniform(work_.rows - first_token()) <= 0) return;
    choose_stores(
        pass_, [&](auto activates, const Matrix& out) { store_rows<activates>(sums, out); },
        [&](auto has_options) { store_gated<has_options>(sums); });
  }

 private:
  static constexpr int kPieces = kFp8Lanes;  // vectors that a token has in a chunk
  using Words = uint32_t[kPieces];           // a thread's two neighbouring outputs in each

  [[nodiscard]] __device__ __forceinline__ int first_token() const { return thread_ / kWarpSize * 16; }

  // A thread has sums of a quarter of all rows, so their terms pass through shared memory.
  __device__ __forceinline__ void apply(const RowTerms<Weights>& terms, Sums& sums) const {
    sync_threads(kMathBarrier, Tile::kMathThreads);
    staging_.terms[terms.row_of_lane(thread_)] = terms.of_lane(pass_);
    sync_threads(kMathBarrier, Tile::kMathThreads);
    const auto* own = staging_.terms + thread_ % 4 * 2;
#pragma unroll
    for (int i = 0; i < Tile::kRows / 2; ++i) {
      const auto [factor, addend] = own[i / 4 * 8 + i % 2];
      float& sum = sums[i / (kUnit / 2)][i % (kUnit / 2)];
      sum = fmaf(sum, factor, addend);
    }
  }

  // Writes a chunk for the warp's first or second 8 tokens. `column` is that of this lane's piece, and may lie outside.
  __device__ __forceinline__ void write(const Words& words, int half, const Matrix& out, int column,
                                        bool converts) const {
    constexpr int kTurns = 8 * kPieces / kWarpSize;
    auto& chunk = staging_.chunks[thread_ / kWarpSize];
    const unsigned lane = thread_ % kWarpSize;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieces; i += 4) {
      cute::SM90_U32x4_STSM_N::copy(words[i], words[i + 1], words[i + 2], words[i + 3],
                                    reinterpret_cast<cute::uint128_t&>(chunk[lane % 8][(i + lane / 8) ^ lane % 8]));
    }
    __syncwarp();
    const bool has_column = static_cast<uint32_t>(column) < static_cast<uint32_t>(out.columns);
    uint4 vectors[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const unsigned token = 2 * turn + lane / kPieces;
      vectors[turn] = converts && !has_column ? uint4{} : chunk[token][lane % kPieces ^ token];
    }
    const int token = first_token() + 8 * half + lane / kPieces;
    const int tokens_left = has_column ? work_.rows - token : 0;
    const int row = work_.first_row + token;
    if (converts) {
      Converted<Element, RowForm::kFp8> results[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) results[turn] = {vectors[turn]};
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (2 * turn < tokens_left) results[turn].store(out, pass_.output_scales, row + 2 * turn, column);
      }
    } else {
      Element* target = out.row<Element>(row) + column;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, target += 2 * out.row_stride) {
        if (2 * turn < tokens_left) __stcg(reinterpret_cast<uint4*>(target), vectors[turn]);
      }
    }
  }

  // One output for each row of the tile.
  template <bool kActivates>
  __device__ __forceinline__ void store_rows(const Sums& sums, const Matrix& out) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int column = Tile::output_of(pass_, work_.block, slab * kUnit + thread_ % kPieces * 8);
#pragma unroll(kActivates ? 1 : 2)
      for (int half = 0; half < 2; ++half) {
        float results[2 * kPieces];
#pragma unroll
        for (int i = 0; i < 2 * kPieces; ++i) results[i] = pick(sums[slab], half, i / 2, i % 2);
        if constexpr (kActivates) apply_to_gate(gemm_.activation, results);
        Words words;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) words[i] = pack_pair<Element>(results[2 * i], results[2 * i + 1]);
        write(words, half, out, column, kActivates && pass_.converts_output);
      }
    }
  }

  // One output for each pair of rows, which are neighbours or else one run apart (see TileShape).
  template <bool kHasOptions>
  __device__ __forceinline__ void store_gated(const Sums& sums) const {
    constexpr int kPairs = kUnit / 8;  // of a thread, for one token in one slab
    Activation activation = kHasOptions ? gemm_.activation : Activation{};
    activation.gated = true;
    const bool interleaved = kHasOptions && gemm_.interleaved;
#pragma unroll(kHasOptions ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      Words words;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        float gate[kPairs];
        float up[kPairs];
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          gate[i] = interleaved ? pick(sums[slab], half, i, 0) : pick(sums[slab], half, i / 2, i % 2);
          up[i] = interleaved ? pick(sums[slab], half, i, 1) : pick(sums[slab], half, Tile::kRun / 8 + i / 2, i % 2);
        }
        apply_activation(activation, gate, up);
#pragma unroll
        for (int i = 0; i < kPairs; i += 2) words[(slab * kPairs + i) / 2] = pack_pair<Element>(gate[i], gate[i + 1]);
      }
      if (interleaved) make_neighbours(words);
      write(words, half, gemm_.out, work_.block * kUnit + thread_ % kPieces * 8, pass_.converts_output);
    }
  }

  // Of the sums in a slab, that for the first or second token, and for the first or second of the thread's rows in a
  // piece.
  static __device__ __forceinline__ float pick(const float* slab, int half, int piece, int row) {
    return half == 0 ? slab[4 * piece + row] : slab[4 * piece + 2 + row];
  }

  // Lane q of four has outputs q and q + 4 of each piece, and ends up with 2q and 2q + 1.
  __device__ __forceinline__ void make_neighbours(Words& words) const {
#pragma unroll
    for (uint32_t& word : words) {
      const uint32_t even = __shfl_sync(kAllLanes, word, 2 * thread_, 4);
      const uint32_t odd = __shfl_sync(kAllLanes, word, 2 * thread_ + 1, 4);
      word = __byte_perm(even, odd, thread_ % 4 < 2 ? 0x5410 : 0x7632);
    }
  }

  Staging& staging_;
  const Pass& pass_;
  const Gemm& gemm_;
  const Work& work_;
  unsigned thread_;
};

}  // namespace moesaic::cuda::sm90
