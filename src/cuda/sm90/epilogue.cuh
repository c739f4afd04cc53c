// Turns a tile's sums into rows of the output.
//
//   sums * factor + bias --activation in fp32--> round, transpose (stmatrix) --> staging[token][output] --> stores
//
// Only ungated activations loop over the chunks of tokens: a gated loop keeps all the sums alive, and spills.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "core/activation.h"
#include "cuda/element.cuh"
#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/row_terms.cuh"
#include "cuda/sm90/stores.cuh"

namespace moesaic::cuda::sm90 {

// Made by each math thread for each tile. A team stores its rows without waiting for the other.
template <class Weights>
class Epilogue {
 public:
  using Element = typename Weights::Element;
  using Tile = typename Weights::Tile;
  using Sums = typename Tile::Sums;
  static constexpr int kRows = Tile::kSlabs * kMmaRows;  // of a team

  // Two buffers take turns, so one barrier a chunk is enough. A chunk is 16 tokens of all the team's rows, or 32 tokens
  // of half of them.
  struct Staging {
    uint4 buffers[Tile::kTeams][2][2 * kRows];
  };

  // Which part of a tile a team multiplies: its own rows, if they exist, by this many units of tokens.
  static constexpr int kUnit = Tile::kUnit;
  static constexpr int kMostUnits = Tile::kTokens / kUnit;
  static __device__ __forceinline__ int units_of(const Pass& pass, const Work& work, int team) {
    const bool has_rows = team == 0 || Tile::output_of(pass, work.block, team * kRows) >= 0;
    return has_rows ? ceil_div<unsigned>(work.rows, kUnit) : 0;
  }

  __device__ __forceinline__ Epilogue(Staging& staging, const Pass& pass, const Work& work, unsigned thread)
      : staging_(staging), pass_(pass), gemm_(pass.gemm), work_(work), thread_(thread) {}

  __device__ __forceinline__ void store(const Sums& sums, const RowTerms<Weights>& row_terms, bool has_sums) const {
    if (!has_sums) return;
    Terms terms = {};
    if (row_terms.exist(pass_)) {
      const auto own = row_terms.of_lane(pass_);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
        const int source = i * 8 + lane() / 4;
        terms[i] = {__shfl_sync(kAllLanes, own.factor, source), __shfl_sync(kAllLanes, own.addend, source)};
      }
    }
    choose_stores(
        pass_, [&](auto activates, const Matrix& out) { store_rows<activates>(sums, terms, out); },
        [&](auto has_options) { store_gated<has_options>(sums, terms); });
  }

 private:
  using Terms = typename RowTerms<Weights>::Terms[2 * Tile::kSlabs];  // of a thread's two rows in each slab
  static constexpr bool kMayDeal = Weights::Tokens::kStoredForm == RowForm::kDealt;
  static_assert(Weights::Tokens::kStoredForm != RowForm::kFp8, "the scale of an FP8 row spans both teams' outputs");

  // Carries chunks of kPieces vectors a token from staging to a matrix. A thread has the same vector of every token
  // that it takes.
  template <int kPieces>
  class Writer {
   public:
    static constexpr int kTokens = 2 * kRows / kPieces;

    // `column` is that of this thread's vector, and may lie outside `out`.
    __device__ __forceinline__ Writer(const Epilogue& epilogue, const Matrix& out, int column)
        : epilogue_(epilogue),
          first_token_(epilogue.thread_ % kWarpgroupSize / kPieces),
          tokens_left_(epilogue.work_.rows - first_token_),
          has_column_(static_cast<uint32_t>(column) < static_cast<uint32_t>(out.columns)),
          step_(kStride * out.row_stride),
          next_(out.row<Element>(epilogue.work_.first_row + first_token_) + column) {
      sync_team(epilogue.thread_);  // the writer before this one has been read out
    }

    // Each lane names one row of four 8 x 8 blocks, which the warp holds transposed in `values`.
    __device__ __forceinline__ void stage(unsigned token, unsigned piece, const float* values) const {
      cute::SM90_U16x8_STSM_T::copy(pack_pair<Element>(values[0], values[1]), pack_pair<Element>(values[2], values[3]),
                                    pack_pair<Element>(values[4], values[5]), pack_pair<Element>(values[6], values[7]),
                                    reinterpret_cast<cute::uint128_t&>(at(token, piece)));
    }

    // Writes the staged chunk, dealt for the next pass if it `deals`, and moves on to the next chunk.
    __device__ __forceinline__ void write(bool deals) {
      sync_team(epilogue_.thread_);
      uint4 vectors[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        vectors[turn] = at(first_token_ + turn * kStride, epilogue_.thread_ % kPieces);
      }
      if (kMayDeal && deals) {
        for (uint4& vector : vectors) vector = deal(vector);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (has_column_ && turn * kStride < tokens_left_)
          __stcg(reinterpret_cast<uint4*>(next_ + turn * step_), vectors[turn]);
      }
      buffer_ ^= 1;
      next_ += kTurns * step_;
      tokens_left_ -= kTokens;
    }

   private:
    static constexpr int kStride = kWarpgroupSize / kPieces;
    static constexpr int kTurns = kTokens / kStride;

    __device__ __forceinline__ uint4& at(unsigned token, unsigned piece) const {
      constexpr int kBanks = std::min(kPieces, 8);
      auto& buffer = epilogue_.staging_.buffers[epilogue_.thread_ / kWarpgroupSize][buffer_];
      return buffer[token * kPieces + (piece ^ token * kBanks / 8 % kBanks)];
    }

    const Epilogue& epilogue_;
    unsigned first_token_;
    int tokens_left_;
    bool has_column_;
    int64_t step_;
    Element* next_;
    int buffer_ = 0;
  };

  // Volatile, or a loop computes all its chunks and then selects one.
  static __device__ __forceinline__ float apply(typename RowTerms<Weights>::Terms terms, float sum) {
    float result = 0;
    asm volatile("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(sum), "f"(terms.factor), "f"(terms.addend));
    return result;
  }

  // A thread's results for chunk `chunk`, kCount in each slab.
  template <int kCount>
  static __device__ __forceinline__ void pick(const Sums& sums, const Terms& terms, int chunk,
                                              float (&results)[Tile::kSlabs * kCount]) {
    with_constant<Tile::kTokens / 2 / kCount>(chunk, [&](auto index) {
#pragma unroll
      for (int i = 0; i < Tile::kSlabs * kCount; ++i) {
        const int slab = i / kCount;
        results[i] = apply(terms[2 * slab + i / 2 % 2], sums[slab][index * kCount + i % kCount]);
      }
    });
  }

  template <int kChunkTokens, bool kLoops, class Visit>
  __device__ __forceinline__ void each_chunk(Visit visit) const {
    constexpr int kChunks = Tile::kTokens / kChunkTokens;
    const int tokens = uniform(work_.rows);
#pragma unroll(kLoops ? 1 : kChunks)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      visit(chunk);
      if ((chunk + 1) * kChunkTokens >= tokens) break;
    }
  }

  [[nodiscard]] __device__ __forceinline__ unsigned first_row() const { return thread_ / kWarpgroupSize * kRows; }

  // One output for each row of the tile.
  template <bool kActivates>
  __device__ __forceinline__ void store_rows(const Sums& sums, const Terms& terms, const Matrix& out) const {
    constexpr int kPieces = kRows / 8;
    Writer<kPieces> writer(*this, out, Tile::output_of(pass_, work_.block, first_row() + thread_ % kPieces * 8));
    const bool deals = kActivates && pass_.converts_output;
    each_chunk<16, kActivates>([&](int chunk) {
      float results[Tile::kSlabs * 8];
      pick<8>(sums, terms, chunk, results);
      if constexpr (kActivates) apply_to_gate(gemm_.activation, results);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const unsigned piece = Tile::row_of(thread_ % kWarpgroupSize, slab) / 16U * 2 + thread_ / 8 % 2;
        writer.stage(thread_ / 16 % 2 * 8 + thread_ % 8, piece, results + 8 * slab);
      }
      writer.write(deals);
    });
  }

  // A thread's results for 32 tokens, as pairs of rows one run apart (see TileShape): 8 tokens' worth for each of its
  // kSlabs pairs.
  static constexpr int kPairs = 8 * Tile::kSlabs;
  static __device__ __forceinline__ void split_runs(const float (&results)[2 * kPairs], float (&first)[kPairs],
                                                    float (&second)[kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int index = i % 8 / 2 * 4 + i / 8 * 2 + i % 2;
      first[i] = results[index];
      second[i] = results[index + (Tile::kSlabs == 1 ? 2 : 16)];
    }
  }

  // Likewise for neighbouring rows, which lie in different lanes. Of a warp's 16 rows in a slab, the lanes that hold
  // row r and r + 8 end up with rows 2r and 2r + 1.
  __device__ __forceinline__ void split_neighbours(const float (&results)[2 * kPairs], float (&first)[kPairs],
                                                   float (&second)[kPairs]) const {
    const unsigned row = thread_ / 4 % 8;
    const unsigned source = (2 * row % 8 + row / 4) * 4 + thread_ % 4;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float* own = results + i / 2 * 4 + i % 2;
      const float one = __shfl_sync(kAllLanes, row % 2 == 0 ? own[0] : own[2], source);
      const float other = __shfl_sync(kAllLanes, row % 2 == 0 ? own[2] : own[0], source ^ 4);
      first[i] = row < 4 ? one : other;
      second[i] = row < 4 ? other : one;
    }
  }

  // One output for each pair of rows.
  template <bool kHasOptions>
  __device__ __forceinline__ void store_gated(const Sums& sums, const Terms& terms) const {
    constexpr int kPieces = kRows / 16;
    Activation activation = kHasOptions ? gemm_.activation : Activation{};
    activation.gated = true;
    const unsigned place = first_row() / 2 + thread_ % kPieces * 8;
    const int column = work_.block * (pass_.rows / 2) + static_cast<int>(place);
    Writer<kPieces> writer(*this, gemm_.out, 2 * place < pass_.rows ? column : -1);
    const bool interleaved = kHasOptions && gemm_.interleaved;
    const bool deals = pass_.converts_output;
    const unsigned warp = thread_ % kWarpgroupSize / kWarpSize;
    const unsigned first_piece = warp * (interleaved ? 1 : Tile::kSlabs);
    each_chunk<32, false>([&](int chunk) {
      float results[2 * kPairs];
      float gate[kPairs];
      float up[kPairs];
      pick<16>(sums, terms, chunk, results);
      interleaved ? split_neighbours(results, gate, up) : split_runs(results, gate, up);
      apply_activation(activation, gate, up);
#pragma unroll
      for (int pair = 0; pair < Tile::kSlabs; ++pair) {
        writer.stage(thread_ % kWarpSize, first_piece + pair * (interleaved ? 4 : 1), gate + 8 * pair);
      }
      writer.write(deals);
    });
  }

  Staging& staging_;
  const Pass& pass_;
  const Gemm& gemm_;
  const Work& work_;
  unsigned thread_;
};

}  // namespace moesaic::cuda::sm90
