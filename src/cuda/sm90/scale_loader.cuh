// Brings the scales and zero points of a tile's blocks into the pipeline, as 16-bit values.
//
// They cannot come by TMA, since their rows are seldom a multiple of 16 bytes. They pass through registers instead, so
// the warps take whole stages in turn to hide the latency.
#pragma once

#include "cuda/decoders.cuh"
#include "cuda/scale_batch.cuh"
#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/row_terms.cuh"

namespace moesaic::cuda::sm90 {

// Needs contiguous rows of values, one row for each row of weights, and blocks whose width is a power of two, 16 or
// more. A scale for a whole row is left to row_terms.cuh.
template <class Element, class Decoder, class Tile, int kWarps>
class ScaleLoader {
 public:
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kUnits = Tile::kDepth / kDealtGroup;  // a unit is two multiplies deep

  // An entry is the two rows that a math thread has of a slab, and has one word for them in each unit. The second half
  // of a unit has words of its own only where blocks are that narrow. The padding puts those in other banks.
  using Half = uint32_t[Tile::kRows / 2 * kUnits + 2];
  struct Stage {
    Half planes[Decoder::kHasZeros ? 2 : 1][2];  // scales, and then zeros
  };
  static __device__ __forceinline__ int halves(const WeightStack& weights) {
    return scales_whole_rows(weights) || (weights.block_columns | weights.column_offset) % kDealtGroup == 0 ? 1 : 2;
  }
  static __device__ __forceinline__ unsigned entry_of(unsigned row) { return row / 16 * 8 + row % 8; }

  __device__ __forceinline__ ScaleLoader(const Pass& pass, const Work& work)
      : pass_(pass),
        weights_(pass.gemm.weights),
        expert_(work.expert),
        first_output_(Tile::first_output(pass, work.block) + Tile::offset_of(pass, row_of(lane() / kUnits))) {}

  template <class Ring, class Turn>
  __device__ __forceinline__ void load_all(Stage* stages, Ring& ring, Turn& at) const {
    const int half_count = halves(weights_);
    const bool loads_both = !Decoder::kHasZeros && has_byte_pairs();
    const int steps = pass_.steps;
#pragma unroll 1
    for (; at.step < steps; at.next()) {
#pragma unroll 1
      for (int batch = 0; batch < kPlanes * kBatches; ++batch) {
        const int plane = batch / kBatches;
        const int first_entry = batch % kBatches * kTurns * kEntriesPerTurn;
        const Stack& values = plane == 0 ? weights_.scales : weights_.zeros;
        const bool is_constant = plane == 0 ? scales_whole_rows(weights_) : !values;
        Rows rows = {};
#pragma unroll 1
        for (int half = 0; half < half_count; ++half) {
          const int byte = loads_both ? half : 0;
          Words words;
          if (is_constant) {
            const float constant = plane == 0 ? Decoder::kScaleFactor : Decoder::kRawZero;
            for (uint32_t& word : words) word = pack_pair<Element>(constant, constant);
          } else {
            if (byte == 0)
              read(values, at.step * Tile::kDepth + half * kMmaDepth, first_entry, loads_both ? 2 : 1, rows);
            widen(values.first.dtype, rows, byte, words);
          }
          ring.await_free(at);
          uint32_t* target = stages[at.slot].planes[plane][half] + first_entry * kUnits + lane();
#pragma unroll
          for (int turn = 0; turn < kTurns; ++turn) target[turn * kWarpSize] = words[turn];
        }
      }
      ring.filled_by_warp(at);
    }
  }

 private:
  static constexpr int kPlanes = std::extent_v<decltype(Stage::planes)>;
  static constexpr int kEntriesPerTurn = kWarpSize / kUnits;
  static constexpr int kMostTurns = Tile::kTokens <= kWarpSize ? 16 : 8;  // a large tile leaves fewer registers
  static constexpr int kTurns = std::min(kMostTurns, Tile::kRows / 2 / kEntriesPerTurn);
  static constexpr int kBatches = Tile::kRows / 2 / (kTurns * kEntriesPerTurn);
  using Words = uint32_t[kTurns];
  using Rows = uint32_t[2 * kTurns];  // what each row has loaded

  static __device__ __forceinline__ int row_of(int entry) { return entry / 8 * 16 + entry % 8; }

  // Whether the scales of a unit's halves are two bytes that one load can bring.
  [[nodiscard]] __device__ __forceinline__ bool has_byte_pairs() const {
    const Matrix& matrix = weights_.scales.first;
    const auto counts = bit_cast<uintptr_t>(matrix.data) | weights_.scales.stride | matrix.row_stride | matrix.columns;
    return element_size(matrix.dtype) == 1 && counts % 2 == 0 && weights_.block_columns == kMmaDepth &&
           weights_.column_offset % kDealtGroup == 0;
  }

  // Loads `count` neighbouring values for each row. Rows and inputs past the end take the last ones.
  __device__ __forceinline__ void read(const Stack& values, int first_input, int first_entry, int count,
                                       Rows& rows) const {
    const Matrix& matrix = values.first;
    const int size = element_size(matrix.dtype);
    const int input = weights_.column_offset + first_input + lane() % kUnits * kDealtGroup;
    const int block = min(input >> (__ffs(weights_.block_columns) - 1), static_cast<int>(matrix.columns) - count);
    const char* column = static_cast<const char*>(matrix.data) + (expert_ * values.stride + block) * size;
    asm("" : "+l"(column));  // or its parts are added to each address
    const auto row_bytes = static_cast<uint32_t>(matrix.row_stride * size);
    const auto last = static_cast<uint32_t>(matrix.rows) - 1;
    const uint32_t first = unhoistable(first_output_) + Tile::offset_of(pass_, row_of(first_entry));
    load_values(count * size, rows, [&](int i) {
      const uint32_t output = first + Tile::offset_of(pass_, row_of(i / 2 * kEntriesPerTurn) + i % 2 * 8);
      return column + uint64_t{min(output, last)} * row_bytes;
    });
  }

  // From stored bits, at `byte` of each load, to the numbers that the decoder needs.
  static __device__ __forceinline__ void widen(DType dtype, Rows& rows, int byte, Words& words) {
    if (Decoder::kHasZeros && dtype == DType::kInt8) {
      const auto zero = [&](int i) { return static_cast<int8_t>(rows[i]) + Decoder::kRawZero; };
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) words[turn] = pack_pair<Element>(zero(2 * turn), zero(2 * turn + 1));
    } else {
      widen_pairs<Element>(dtype, Decoder::kScaleFactor, rows, byte, words);
    }
  }

  const Pass& pass_;
  const WeightStack& weights_;
  int expert_;
  uint32_t first_output_;  // of this lane's first entry
};

}  // namespace moesaic::cuda::sm90
