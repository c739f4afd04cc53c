// The product for a few rows, which goes at the speed of memory. Lanes run along the inputs.
//
//   4 weight rows --decode a chunk--+
//                                   +--multiply--> x scale --> lane sums --add the lanes--> sums
//   a group of the batch's rows ----+
//
// Weights go from the cache to registers and are stored nowhere.
#include "cpu/simd/method.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr int kOutputs = 4;  // of a tile
constexpr int64_t kBlockOutputs = 16;
constexpr int64_t kStripOutputs = 64;

template <class Encoding>
constexpr int kGroup = kRegisters < 32     ? 2
                       : Encoding::kScaled ? 4
                                           : 6;

template <class Encoding, class Arithmetic, int kRows>
class DotTile {
 public:
  // Past the block's last output, the tile repeats it.
  MOESAIC_INLINE DotTile(const Reader<Encoding>& reader, int64_t first_output) : reader_(reader) {
    MOESAIC_UNROLL
    for (int i = 0; i < kOutputs; ++i) outputs_[i] = smaller(first_output + i, reader.rows() - 1);
  }

  template <bool kWhole>
  MOESAIC_INLINE void add_chunk(const Words* rows, int64_t chunk) {
    rows += chunk * kOperands * kGroup<Encoding>;
    typename Encoding::Codes codes[kOutputs];
    MOESAIC_UNROLL
    for (int i = 0; i < kOutputs; ++i) codes[i] = reader_.template codes<kWhole>(outputs_[i], chunk);
    const auto weight = [&](int i, int operand) { return Arithmetic::operand(reader_.encoding(), codes[i], operand); };

    if constexpr (Encoding::kScaled) {
      Floats unscaled[kOutputs][kRows] = {};
      accumulate(unscaled, rows, weight);
      if (reader_.has_zeros()) [[unlikely]] {
        accumulate(unscaled, rows, [&](int i, int /*operand*/) {
          const Floats offset = -reader_.zeros(outputs_[i], chunk);
          return Arithmetic::operand({offset, offset}, 0);
        });
      }
      MOESAIC_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        const Floats scales = reader_.scales(outputs_[i], chunk);
        MOESAIC_UNROLL
        for (int row = 0; row < kRows; ++row) sums_[i][row] += unscaled[i][row] * scales;
      }
    } else {
      accumulate(sums_, rows, weight);
    }
  }

  MOESAIC_INLINE void write(Sums sums) const {
    MOESAIC_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats totals = sum_each(sums_[0][row], sums_[1][row], sums_[2][row], sums_[3][row]);
      memcpy(sums.at(row, 0), &totals, kOutputs * sizeof(float));
    }
  }

 private:
  static constexpr int kOperands = Encoding::kPhases / Arithmetic::kDepth;

  template <class Weight>
  static MOESAIC_INLINE void accumulate(Floats (&sums)[kOutputs][kRows], const Words* rows, const Weight& weight) {
    MOESAIC_UNROLL
    for (int operand = 0; operand < kOperands; ++operand, rows += kGroup<Encoding>) {
      MOESAIC_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        const Words weights = weight(i, operand);
        MOESAIC_UNROLL
        for (int row = 0; row < kRows; ++row) sums[i][row] = Arithmetic::multiply_add(sums[i][row], weights, rows[row]);
      }
    }
  }

  const Reader<Encoding>& reader_;
  int64_t outputs_[kOutputs];
  Floats sums_[kOutputs][kRows] = {};
};

template <class Encoding, class Arithmetic, int kRows>
[[gnu::noinline, gnu::flatten]] void multiply_group(const Reader<Encoding>& shared_reader, const Words* rows, Sums sums,
                                                    Prefetcher& shared_prefetcher) {
  const Reader<Encoding> reader = shared_reader;
  Prefetcher prefetcher = shared_prefetcher;
  const int64_t whole_chunks = reader.whole_chunks();
  for (int64_t output = 0; output < reader.rows(); output += kOutputs) {
    DotTile<Encoding, Arithmetic, kRows> tile(reader, output);
    for (int64_t chunk = 0; chunk < whole_chunks; ++chunk) {
      prefetcher.step();
      tile.template add_chunk<true>(rows, chunk);
    }
    if (whole_chunks < reader.chunks()) tile.template add_chunk<false>(rows, whole_chunks);
    tile.write({sums.at(0, output), sums.stride});
  }
  shared_prefetcher = prefetcher;
}

template <class Encoding, class Arithmetic>
void multiply_block(const BlockProduct& product) {
  const Reader<Encoding> reader(product.weights, product.block);
  const Batch& batch = product.batch;
  const int64_t tiles = ceil_div(batch.rows, kGroup<Encoding>) * ceil_div(reader.rows(), kOutputs);
  Prefetcher prefetcher(product.upcoming, tiles * reader.whole_chunks());
  for (int64_t row = 0; row < batch.rows; row += kGroup<Encoding>) {
    with_count<kGroup<Encoding>>(batch.rows - row, [&](auto rows) {
      multiply_group<Encoding, Arithmetic, rows>(reader, batch.at(row, 0),
                                                 {product.sums.at(row, 0), product.sums.stride}, prefetcher);
    });
  }
}

}  // namespace

Method dot_method(const WeightStack& weights, bool in_bf16) {
  Method method = with_encoding(weights, in_bf16, []<class Encoding, class Arithmetic>(Encoding, Arithmetic) {
    return staged_for<Arithmetic, Encoding::kPhases>(kGroup<Encoding>, multiply_block<Encoding, Arithmetic>);
  });
  method.strip_outputs = kStripOutputs;
  method.block_outputs = kBlockOutputs;
  method.block_inputs = weights.inputs;
  return method;
}

}  // namespace moesaic::cpu::MOESAIC_ISA
