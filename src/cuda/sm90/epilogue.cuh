// Turns a tile's sums into rows of the output.
//
//   sums + bias --activation in fp32--> round, transpose (stmatrix) --> staging[token][output] --> 16-byte stores
//
// Few warps run this while the tensor cores wait, so it is unrolled and keeps its dependent chains short.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "core/activation.h"
#include "cuda/element.cuh"
#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

inline constexpr int kMathBarrier = 1;

// Made by each math thread for each tile. kForm is the one that Pass::converts_output asks for.
template <class Element, class Tile, RowForm kForm>
class Epilogue {
 public:
  using Sums = typename Tile::Sums;

  // Two buffers take turns, so one barrier a chunk is enough. A chunk is 16 tokens of all the tile's rows, or 32 tokens
  // of half of them.
  struct Staging {
    uint4 buffers[2][2 * Tile::kRows];
  };

  __device__ __forceinline__ Epilogue(Staging& staging, const Pass& pass, const Work& work, unsigned thread)
      : staging_(staging), pass_(pass), gemm_(pass.gemm), work_(work), thread_(thread) {}

  // One warp or more ask for a tile's bias as they start to load it, so that it is near by after the multiplies.
  static __device__ __forceinline__ void prefetch(const Gemm& gemm, const Work& work, unsigned thread) {
    const Matrix& bias = gemm.bias;
    if (!bias) return;
    const int output = max(Tile::output_of(gemm, work.block, thread * 8 % Tile::kRows), 0);
    const int64_t offset = bias.index(work.expert, output) * element_size(bias.dtype);
    asm volatile("prefetch.L1 [%0];" ::"l"(static_cast<const char*>(bias.data) + offset));
  }

  __device__ __forceinline__ void store(Sums& sums) const {
    if (gemm_.bias) {
      const auto bias = [&](int output) { return gemm_.bias.at(work_.expert, output); };
      Tile::update_rows(sums, gemm_, work_.block, thread_, bias,
                        [](float sum, float term) { return __fadd_rn(sum, term); });
    }
    if (!gemm_.activated || gemm_.preactivations) store_sums(sums, gemm_.activated ? gemm_.preactivations : gemm_.out);
    if (gemm_.activated) store_activated(sums);
  }

 private:
  // Carries chunks of kPieces vectors a token from staging to a matrix. A thread has the same vector of every token
  // that it takes.
  template <int kPieces>
  class Writer {
   public:
    static constexpr int kTokens = 2 * Tile::kRows / kPieces;

    // `column` is that of this thread's vector, and may lie outside `out`.
    __device__ __forceinline__ Writer(const Epilogue& epilogue, const Matrix& out, int column)
        : staging_(epilogue.staging_),
          piece_(epilogue.thread_ % kPieces),
          first_token_(epilogue.thread_ / kPieces),
          tokens_left_(epilogue.work_.rows - first_token_),
          columns_left_(column < 0 ? 0 : static_cast<int>(out.columns) - column),
          step_(kStride * out.row_stride),
          next_(out.row<Element>(epilogue.work_.first_row + first_token_) + column) {
      sync_threads(kMathBarrier, Tile::kMathThreads);  // the writer before this one has been read out
    }

    // Each lane names one row of four 8 x 8 blocks, which the warp holds transposed in `values`.
    __device__ __forceinline__ void stage(unsigned token, unsigned piece, const float* values) const {
      cute::SM90_U16x8_STSM_T::copy(pack_pair<Element>(values[0], values[1]), pack_pair<Element>(values[2], values[3]),
                                    pack_pair<Element>(values[4], values[5]), pack_pair<Element>(values[6], values[7]),
                                    reinterpret_cast<cute::uint128_t&>(at(token, piece)));
    }

    // Calls visit(turn, vector, whether its token exists) for this thread's share of the staged chunk.
    template <class Visit>
    __device__ __forceinline__ void read(Visit visit) {
      sync_threads(kMathBarrier, Tile::kMathThreads);
      uint4 vectors[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) vectors[turn] = at(first_token_ + turn * kStride, piece_);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) visit(turn, vectors[turn], turn * kStride < tokens_left_);
      buffer_ ^= 1;
    }

    // Writes the staged chunk, `shift` columns to the right.
    __device__ __forceinline__ void write(int shift = 0) {
      read([&](int turn, uint4 vector, bool exists) {
        if (exists && shift < columns_left_) __stcg(reinterpret_cast<uint4*>(next_ + turn * step_ + shift), vector);
      });
    }

    __device__ __forceinline__ void next_chunk() {
      next_ += kTurns * step_;
      tokens_left_ -= kTokens;
    }

   private:
    static constexpr int kStride = Tile::kMathThreads / kPieces;
    static constexpr int kTurns = kTokens / kStride;

    __device__ __forceinline__ uint4& at(unsigned token, unsigned piece) const {
      return staging_.buffers[buffer_][token * kPieces + (piece ^ token % std::min(kPieces, 8))];
    }

    Staging& staging_;
    unsigned piece_;
    unsigned first_token_;
    int tokens_left_;
    int columns_left_;
    int64_t step_;
    Element* next_;
    int buffer_ = 0;
  };

  __device__ __forceinline__ void store_sums(const Sums& sums, const Matrix& out) const {
    constexpr int kPieces = Tile::kRows / 8;
    Writer<kPieces> writer(*this, out, Tile::output_of(gemm_, work_.block, thread_ % kPieces * 8));
    const int tokens = work_.rows;
#pragma unroll
    for (int start = 0; start < Tile::kTokens; start += 16) {
      if (start > 0 && start >= tokens) break;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const unsigned piece = Tile::row_of(thread_, slab) / 16U * 2 + thread_ / 8 % 2;
        writer.stage(thread_ / 16 % 2 * 8 + thread_ % 8, piece, sums[slab] + start / 2);
      }
      writer.write();
      writer.next_chunk();
    }
  }

  // A thread's sums for 32 tokens from `start` on, as pairs of rows one run apart (see TileShape): 8 tokens' worth for
  // each of its kSlabs pairs.
  static constexpr int kPairs = 8 * Tile::kSlabs;
  static __device__ __forceinline__ void split_runs(const Sums& sums, int start, float (&first)[kPairs],
                                                    float (&second)[kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int index = start / 2 + i % 8 / 2 * 4 + i / 8 * 2 + i % 2;
      first[i] = sums[0][index];
      second[i] = Tile::kSlabs == 1 ? sums[0][index + 2] : sums[Tile::kSlabs - 1][index];
    }
  }

  // Likewise for neighbouring rows, which lie in different lanes. Of a warp's 16 rows in a slab, the lanes that hold
  // row r and r + 8 end up with rows 2r and 2r + 1.
  __device__ __forceinline__ void split_neighbours(const Sums& sums, int start, float (&first)[kPairs],
                                                   float (&second)[kPairs]) const {
    const unsigned row = thread_ / 4 % 8;
    const unsigned source = (2 * row % 8 + row / 4) * 4 + thread_ % 4;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float* own = sums[i / 8] + start / 2 + i % 8 / 2 * 4 + i % 2;
      const float one = __shfl_sync(kAllLanes, row % 2 == 0 ? own[0] : own[2], source);
      const float other = __shfl_sync(kAllLanes, row % 2 == 0 ? own[2] : own[0], source ^ 4);
      first[i] = row < 4 ? one : other;
      second[i] = row < 4 ? other : one;
    }
  }

  // A gated activation makes one value of each pair. An ungated one takes the pairs' two halves in turn.
  __device__ __forceinline__ void store_activated(const Sums& sums) const {
    constexpr int kPieces = Tile::kRows / 16;
    const Activation activation = gemm_.activation;
    const int place = thread_ % kPieces * 8;
    const int column = activation.gated ? work_.block * (Tile::kRows / 2) + place
                                        : work_.block * Tile::kRows + place + place / Tile::kRun * Tile::kRun;
    Writer<kPieces> writer(*this, gemm_.out, column);
    const bool interleaved = gemm_.interleaved;
    const unsigned warp = thread_ / kWarpSize;
    const unsigned first_piece = warp / 4 * 4 * Tile::kSlabs + warp % 4 * (interleaved ? 1 : Tile::kSlabs);
    const int tokens = work_.rows;
#pragma unroll
    for (int start = 0; start < Tile::kTokens; start += 32) {
      if (start > 0 && start >= tokens) break;
      float gate[kPairs];
      float up[kPairs];
      interleaved ? split_neighbours(sums, start, gate, up) : split_runs(sums, start, gate, up);
#pragma unroll 1
      for (int shift = 0;; shift = Tile::kRun) {
        apply_activation(activation, gate, up);
#pragma unroll
        for (int pair = 0; pair < Tile::kSlabs; ++pair) {
          writer.stage(thread_ % kWarpSize, first_piece + pair * (interleaved ? 4 : 1), gate + 8 * pair);
        }
        write_activated(writer, start, column, shift);
        if (activation.gated || shift > 0) break;
        memcpy(gate, up, sizeof(gate));
      }
      writer.next_chunk();
    }
  }

  template <int kPieces>
  __device__ __forceinline__ void write_activated(Writer<kPieces>& writer, int start, int column, int shift) const {
    if constexpr (kForm != RowForm::kPlain) {
      static_assert(kPieces == kFp8Lanes);
      if (pass_.converts_output) {
        return writer.read([&](int turn, uint4 vector, bool exists) {
          const int token = start + (turn * Tile::kMathThreads + thread_) / kPieces;
          store_converted<Element, kForm>(vector, gemm_.out, pass_.output_scales, work_.first_row + token,
                                          column + shift, exists);
        });
      }
    }
    writer.write(shift);
  }

  Staging& staging_;
  const Pass& pass_;
  const Gemm& gemm_;
  const Work& work_;
  unsigned thread_;
};

}  // namespace moesaic::cuda::sm90
