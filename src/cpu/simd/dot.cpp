// The product for a few rows, which goes at the speed of memory. Lanes run along the inputs.
//
//   4 weight rows --decode a chunk--+
//                                   +--multiply--> x scale --> lane sums --add the lanes--> sums
//   a group of the batch's rows ----+
//
// Weights go from the cache to registers and are stored nowhere. The 4 rows come from the quarters of a
// block, so that memory sees four long streams however short a row is.
#include "cpu/simd/digits.h"
#include "cpu/simd/method.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr int kOutputs = 4;  // of a tile
constexpr int64_t kRowsBeforeTiles = 4;
constexpr int kNearBytes = 256;
constexpr int64_t kBlockBytes = 131072;  // two blocks and the batch fit the second cache
constexpr int64_t kStripOutputs = 64;

template <class Encoding>
constexpr int kGroup = Encoding::kScaled ? 4
                       : kRegisters < 32 ? 2
                                         : 6;

// A row that is alone in its group may have digits, which take the place of a second row.
template <class Encoding>
using LoneRow = Digits<Encoding, kGroup<Encoding>>;

template <class Encoding, class Arithmetic>
void stage_group(const Row* rows, int64_t first, int64_t count, const Batch& batch) {
  stage_rows<Arithmetic, Encoding::kPhases>(rows, first, count, batch);
  if constexpr (LoneRow<Encoding>::kExist) {
    static_assert(kGroup<Encoding> == kStagedRows);
    for (int64_t vector = 0; count == 1 && vector < batch.vectors; vector += Encoding::kPhases)
      LoneRow<Encoding>::stage(batch.at(first, vector), batch.at(first + 1, vector));
  }
}

template <class Encoding, class Arithmetic, int kRows>
class DotTile {
 public:
  // An `output_step` of 0 computes one output four times.
  MOESAIC_INLINE DotTile(const Reader<Encoding>& reader, int64_t first_output, int64_t output_step)
      : reader_(reader.rows_from(first_output, output_step)) {}

  template <bool kWhole>
  MOESAIC_INLINE void add_chunk(const Words* rows, int64_t chunk) {
    rows += chunk * kOperands * kGroup<Encoding>;
    if constexpr (kRows == 1 && LoneRow<Encoding>::kExist) {
      if (!reader_.has_zeros() && LoneRow<Encoding>::hold(rows + 1)) [[likely]]
        return add_digits<kWhole>(rows + 1, chunk);
    }
    MOESAIC_UNROLL
    for (int first = 0; first < kOutputs; first += kAtOnce) add_outputs<kWhole>(rows, chunk, first);
  }

  MOESAIC_INLINE void write(Sums sums, int64_t output_step) const {
    MOESAIC_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats totals = sum_each(sums_[0][row], sums_[1][row], sums_[2][row], sums_[3][row]);
      MOESAIC_UNROLL
      for (int i = 0; i < kOutputs; ++i) *sums.at(row, i * output_step) = totals[i];
    }
  }

 private:
  static constexpr int kOperands = Encoding::kPhases / Arithmetic::kDepth;

  // Decoding several outputs side by side takes more than 16 registers.
  static constexpr int kAtOnce = Encoding::kScaled && kRegisters < 32 ? 1 : kOutputs;

  // Without the two asm statements the compiler makes all the loads first, and copies their results to the stack.
  template <bool kWhole>
  MOESAIC_INLINE void add_digits(const Words* digits, int64_t chunk) {
    asm volatile("" ::: "memory");
    MOESAIC_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      asm volatile("" : "+r"(digits));
      const Floats unscaled = LoneRow<Encoding>::multiply(reader_.template codes<kWhole>(i, chunk), digits);
      sums_[i][0] += unscaled * reader_.scales(i, chunk);
    }
  }

  template <bool kWhole>
  MOESAIC_INLINE void add_outputs(const Words* rows, int64_t chunk, int first) {
    typename Encoding::Codes codes[kAtOnce];
    MOESAIC_UNROLL
    for (int i = 0; i < kAtOnce; ++i) codes[i] = reader_.template codes<kWhole>(first + i, chunk);
    if constexpr (kRows > 2 && !Encoding::kScaled) {
      // With this much arithmetic to a load, the core does not look far enough ahead by itself.
      MOESAIC_UNROLL
      for (int i = 0; i < kAtOnce; ++i) __builtin_prefetch(reader_.address(first + i, chunk) + kNearBytes);
    }
    const auto weight = [&](int i, int operand) { return Arithmetic::operand(reader_.encoding(), codes[i], operand); };

    if constexpr (Encoding::kScaled) {
      Floats unscaled[kAtOnce][kRows] = {};
      if (reader_.has_zeros()) [[unlikely]] {
        // As a sum of their own, the zero points would cancel badly against a large input.
        Floats phases[kAtOnce][Encoding::kPhases];
        MOESAIC_UNROLL
        for (int i = 0; i < kAtOnce; ++i) reader_.decode(codes[i], first + i, chunk, phases[i]);
        accumulate(unscaled, rows, [&](int i, int operand) { return Arithmetic::operand(phases[i], operand); });
      } else {
        accumulate(unscaled, rows, weight);
      }
      MOESAIC_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Floats scales = reader_.scales(first + i, chunk);
        MOESAIC_UNROLL
        for (int row = 0; row < kRows; ++row) sums_[first + i][row] += unscaled[i][row] * scales;
      }
    } else {
      accumulate(sums_, rows, weight);
    }
  }

  template <class Weight>
  static MOESAIC_INLINE void accumulate(Floats (&sums)[kAtOnce][kRows], const Words* rows, const Weight& weight) {
    MOESAIC_UNROLL
    for (int operand = 0; operand < kOperands; ++operand, rows += kGroup<Encoding>) {
      MOESAIC_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Words weights = weight(i, operand);
        MOESAIC_UNROLL
        for (int row = 0; row < kRows; ++row) sums[i][row] = Arithmetic::multiply_add(sums[i][row], weights, rows[row]);
      }
    }
  }

  Reader<Encoding> reader_;
  Floats sums_[kOutputs][kRows] = {};
};

// Prefetches the upcoming block, with one request for each load from the present one and no branch.
// Every group of rows passes over the weights once, and requests its share of each stream: a run of
// whole stored rows if they adjoin, or else a part of each row.
class Lookahead {
 public:
  Lookahead(const Rectangle& upcoming, int64_t chunks, int64_t group, int64_t groups)
      : per_load_(upcoming.rows / kOutputs * upcoming.stride), per_chunk_(ceil_div(upcoming.bytes, chunks * groups)) {
    const bool adjoining = upcoming.stride == upcoming.bytes;
    next_ = upcoming.data + (adjoining ? per_load_ : upcoming.bytes) * group / groups;
    per_tile_ = upcoming.stride / (adjoining ? groups : 1) - chunks * per_chunk_;
  }

  MOESAIC_INLINE void step() {
    MOESAIC_UNROLL
    for (int i = 0; i < kOutputs; ++i) prefetch_line(next_ + i * per_load_);
    next_ += per_chunk_;
  }
  MOESAIC_INLINE void end_tile() { next_ += per_tile_; }

 private:
  const char* next_;
  int64_t per_load_;
  int64_t per_chunk_;
  int64_t per_tile_;
};

template <class Encoding, class Arithmetic, int kRows>
[[gnu::noinline, gnu::flatten]] void multiply_group(const Reader<Encoding>& reader, const Words* rows, Sums sums,
                                                    Lookahead lookahead) {
  const int64_t outputs = reader.rows();
  const int64_t whole_chunks = reader.whole_chunks();
  const bool ragged = whole_chunks < reader.chunks();
  const int64_t tiles = outputs / kOutputs;
  for (int64_t index = 0; index < tiles + outputs % kOutputs; ++index) {
    const int64_t step = index < tiles ? tiles : 0;
    const int64_t output = index < tiles ? index : index + (kOutputs - 1) * tiles;
    DotTile<Encoding, Arithmetic, kRows> tile(reader, output, step);
    for (int64_t chunk = 0; chunk < whole_chunks; ++chunk) {
      lookahead.step();
      tile.template add_chunk<true>(rows, chunk);
    }
    if (ragged) {
      lookahead.step();
      tile.template add_chunk<false>(rows, whole_chunks);
    }
    tile.write({sums.at(0, output), sums.stride}, step);
    lookahead.end_tile();
  }
}

template <class Encoding, class Arithmetic>
void multiply_block(const BlockProduct& product) {
  const Reader<Encoding> reader(product.weights, product.block);
  const Batch& batch = product.batch;
  const int64_t groups = ceil_div(batch.rows, kGroup<Encoding>);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t row = group * kGroup<Encoding>;
    const Lookahead lookahead(product.upcoming, reader.chunks(), group, groups);
    with_count<kGroup<Encoding>>(batch.rows - row, [&](auto rows) {
      multiply_group<Encoding, Arithmetic, rows>(reader, batch.at(row, 0),
                                                 {product.sums.at(row, 0), product.sums.stride}, lookahead);
    });
  }
}

}  // namespace

Method dot_method(const WeightStack& weights, bool in_bf16) {
  Method method = with_encoding(weights, in_bf16, []<class Encoding, class Arithmetic>(Encoding, Arithmetic) {
    Method staged = staged_for<Arithmetic, Encoding::kPhases>(kGroup<Encoding>, multiply_block<Encoding, Arithmetic>);
    staged.stage = stage_group<Encoding, Arithmetic>;
    return staged;
  });
  method.strip_outputs = kStripOutputs;
  method.granule = 16;
  const int64_t row_bytes = larger(weights.data.first.columns * element_size(weights.data.first.dtype), 1);
  method.block_outputs = method.strip_outputs;
  while (method.block_outputs > method.granule && method.block_outputs * row_bytes > kBlockBytes)
    method.block_outputs /= 2;
  method.block_inputs = weights.inputs;
  return method;
}

int64_t most_dot_rows(const WeightStack& weights, bool in_bf16) {
  return with_encoding(weights, in_bf16, [&]<class Encoding, class Arithmetic>(Encoding, Arithmetic) -> int64_t {
    if (kHasTiles && Arithmetic::kDepth == 2) return kRowsBeforeTiles;
    if (Encoding::kScaled) return kRegisters < 32 ? 4 : 16;  // each group of rows decodes the weights again
    // Weights that need no decoding never repay packing while a group of rows stays in the first cache.
    const bool cached = kGroup<Encoding> * weights.inputs * 2 <= 24576;
    return Arithmetic::kDepth == 2 && cached ? 64 : 8;
  });
}

}  // namespace moesaic::cpu::MOESAIC_ISA
