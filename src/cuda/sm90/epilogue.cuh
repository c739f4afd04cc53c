// Turns a tile's sums into rows of the output.
//
//   sums + bias --round, transpose (stmatrix)--> staging[token][weight row] --activation--> 16-byte stores
//
// The second half is a short loop over whole vectors, so layout and activation can be run-time options.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "core/activation.h"
#include "cuda/element.cuh"
#include "cuda/sm90/fp8_rows.cuh"
#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

inline constexpr int kMathBarrier = 1;

// Made by each math thread for each tile. `buffer` is its next staging buffer. kWritesFp8 compiles in
// Pass::output_scales.
template <class Element, class Tile, bool kWritesFp8>
class Epilogue {
 public:
  static constexpr int kPieces = Tile::kRows / 8;  // vectors for each token
  static constexpr int kChunk = 4096 / Tile::kRows < Tile::kTokens ? 4096 / Tile::kRows : Tile::kTokens;

  struct Staging {
    uint4 chunks[2][kChunk][kPieces];
  };

  __device__ __forceinline__ Epilogue(Staging& staging, int& buffer, unsigned thread)
      : staging_(staging), thread_(thread), buffer_(buffer) {}

  // Asks for the bias before the multiplies, so that it is near by afterwards.
  static __device__ __forceinline__ void prefetch(const Gemm& gemm, const Work& work, unsigned thread) {
    if (!gemm.bias) return;
    const int output = Tile::output_of(gemm, work.block, thread % Tile::kRows);
    if (output < 0) return;
    const char* bias = static_cast<const char*>(gemm.bias.data);
    asm volatile(
        "prefetch.L1 [%0];" ::"l"(bias + gemm.bias.index(work.expert, output) * element_size(gemm.bias.dtype)));
  }

  __device__ __forceinline__ void store(typename Tile::Sums& sums, const Pass& pass, const Work& work) {
    const Gemm& gemm = pass.gemm;
    if (gemm.bias) add_bias(sums, gemm, work);
    if (gemm.gated()) {
      store_chunks(sums, work, GatedRows(pass, work, thread_));
    } else {
      store_chunks(sums, work, PlainRows(pass, work, thread_));
    }
  }

 private:
  using Chunk = uint4[kChunk][kPieces];

  static __device__ __forceinline__ int swizzled(int token, int piece) { return piece ^ token % 8; }

  // A thread's share of the output: one vector of every kStride-th token.
  template <int kVectors>
  struct Column {
    static constexpr int kStride = Tile::kMathThreads / kVectors;

    const Gemm& gemm;
    const Matrix& scales;
    int first_token;
    int vector;
    int column;
    bool inside;
    int first_row;
    int tokens;
    int64_t row_stride;
    Element* top;

    __device__ __forceinline__ Column(const Pass& pass, const Work& work, unsigned thread)
        : gemm(pass.gemm),
          scales(pass.output_scales),
          first_token(thread / kVectors),
          vector(thread % kVectors),
          column((work.block * kVectors + vector) * 8),
          inside(column < gemm.out.columns),
          first_row(work.first_row),
          tokens(work.rows),
          row_stride(gemm.out.row_stride),
          top(gemm.out.template row<Element>(first_row) + column) {}

    __device__ __forceinline__ void write(int token, uint4 values) const {
      if (inside) *reinterpret_cast<uint4*>(top + token * row_stride) = values;
    }
    __device__ __forceinline__ void write_activated(int token, uint4 values) const {
      if constexpr (kWritesFp8) {
        static_assert(kVectors % kFp8Lanes == 0);
        if (scales) return store_fp8<Element>(values, gemm.out, scales, first_row + token, column);
      }
      write(token, values);
    }
    __device__ __forceinline__ void save(int token, int output, uint4 values) const {
      Element* row = gemm.preactivations.template row<Element>(first_row + token);
      if (inside) __stcs(reinterpret_cast<uint4*>(row + output), values);
    }
  };

  struct PlainRows : Column<kPieces> {
    using Column<kPieces>::Column;

    __device__ __forceinline__ void finish(const Chunk& chunk, int start) const {
      constexpr int kTurns = kChunk / PlainRows::kStride;
      if (this->gemm.activated) return activate(chunk, start);
      uint4 values[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int token = this->first_token + turn * this->kStride;
        values[turn] = chunk[token][swizzled(token, this->vector)];
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int token = start + this->first_token + turn * this->kStride;
        if (token < this->tokens) this->write(token, values[turn]);
      }
    }

    __device__ __forceinline__ void activate(const Chunk& chunk, int start) const {
#pragma unroll 1
      for (int token = this->first_token; token < min(kChunk, this->tokens - start); token += this->kStride) {
        const uint4 vector = chunk[token][swizzled(token, this->vector)];
        if (this->gemm.preactivations) this->save(start + token, this->column, vector);
        float values[8];
        unpack<Element>(vector, values);
        apply_activation(this->gemm.activation, values, values);
        this->write_activated(start + token, pack<Element>(values));
      }
    }
  };

  struct GatedRows : Column<kPieces / 2> {
    static_assert(kChunk == Column<kPieces / 2>::kStride, "a thread has one vector of a chunk");
    using Column<kPieces / 2>::Column;

    __device__ __forceinline__ void finish(const Chunk& chunk, int start) const {
      constexpr int kRunPieces = Tile::kRun / 8;
      const int token = this->first_token;
      if (start + token >= this->tokens) return;
      const bool interleaved = this->gemm.interleaved;
      const int piece = interleaved ? 2 * this->vector : this->vector + this->vector / kRunPieces * kRunPieces;
      uint4 first = chunk[token][swizzled(token, piece)];
      uint4 second = chunk[token][swizzled(token, piece + (interleaved ? 1 : kRunPieces))];
      if (this->gemm.preactivations) {
        const int output = interleaved ? 2 * this->column : this->column;
        this->save(start + token, output, first);
        this->save(start + token, output + (interleaved ? 8 : static_cast<int>(this->gemm.out.columns)), second);
      }
      if (interleaved) {
        const uint4 odd = every_other(first, second, 0x7632);
        first = every_other(first, second, 0x5410);
        second = odd;
      }
      float gate[8];
      float up[8];
      unpack<Element>(first, gate);
      unpack<Element>(second, up);
      apply_activation(this->gemm.activation, gate, up);
      this->write_activated(start + token, pack<Element>(gate));
    }

    static __device__ __forceinline__ uint4 every_other(uint4 a, uint4 b, uint32_t halves) {
      return {__byte_perm(a.x, a.y, halves), __byte_perm(a.z, a.w, halves), __byte_perm(b.x, b.y, halves),
              __byte_perm(b.z, b.w, halves)};
    }
  };

  __device__ __forceinline__ void add_bias(typename Tile::Sums& sums, const Gemm& gemm, const Work& work) const {
    const auto bias = [&](int output) { return gemm.bias.at(work.expert, output); };
    Tile::update_rows(sums, gemm, work.block, thread_, bias,
                      [](float sum, float term) { return __fadd_rn(sum, term); });
  }

  // Registers cannot be indexed at run time, so each chunk has its own copy of this.
  template <int kStart = 0>
  __device__ __forceinline__ void stage(const typename Tile::Sums& sums, int start, Chunk& chunk) const {
    if constexpr (kStart + kChunk < Tile::kTokens) {
      if (start != kStart) return stage<kStart + kChunk>(sums, start, chunk);
    }
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int piece = Tile::row_of(thread_, slab) / 16 * 2 + thread_ % kWarpSize / 8 % 2;
#pragma unroll
      for (int first = 0; first < kChunk && kStart + first < Tile::kTokens; first += 16) {
        const float* s = sums[slab] + (kStart + first) / 2;
        const int token = first + thread_ % kWarpSize / 16 * 8 + thread_ % 8;
        cute::SM90_U16x8_STSM_T::copy(pack_pair<Element>(s[0], s[1]), pack_pair<Element>(s[2], s[3]),
                                      pack_pair<Element>(s[4], s[5]), pack_pair<Element>(s[6], s[7]),
                                      reinterpret_cast<cute::uint128_t&>(chunk[token][piece ^ thread_ % 8]));
      }
    }
  }

  // One barrier a chunk is enough: whoever writes a buffer again has passed the barrier of the chunk in between.
  template <class Rows>
  __device__ __forceinline__ void store_chunks(const typename Tile::Sums& sums, const Work& work, const Rows& rows) {
#pragma unroll 1
    for (int start = 0; start < work.rows; start += kChunk, buffer_ ^= 1) {
      stage(sums, start, staging_.chunks[buffer_]);
      sync_threads(kMathBarrier, Tile::kMathThreads);
      rows.finish(staging_.chunks[buffer_], start);
    }
  }

  Staging& staging_;
  unsigned thread_;
  int& buffer_;
};

}  // namespace moesaic::cuda::sm90
