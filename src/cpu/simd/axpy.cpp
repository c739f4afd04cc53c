// The product for a few rows and transposed weights, which goes at the speed of memory. Lanes run along the outputs.
//
//   a chunk of kDepth stored rows --decode--+
//                                           +--multiply, add--> sums, in the first cache
//   each row's input, broadcast ------------+
//
// The sums stay in the order of the encoding's phases until the last input.
#include "cpu/simd/method.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr int kGroup = kRegisters / 4;
constexpr int64_t kDepth = 8;
constexpr int64_t kGranule = 256;
constexpr int64_t kWidestStrip = 2048;
constexpr int64_t kBlockBytes = 65536;

// One pass over some stored rows of a block, for one group of the batch's rows.
struct Sweep {
  const float* inputs;
  int64_t input_stride;
  int64_t depth;
  Sums sums;
  bool is_first;
  bool is_last;
  Rectangle upcoming;
};

template <class Encoding, int kRows, bool kWhole>
MOESAIC_INLINE void add_chunk(Reader<Encoding> reader, const Sweep& sweep, int64_t chunk) {
  constexpr int kPhases = Encoding::kPhases;
  const auto sum_at = [&](int row, int phase) { return sweep.sums.at(row, (chunk * kPhases + phase) * kLanes); };
  Floats sums[kRows][kPhases];
  MOESAIC_UNROLL
  for (int i = 0; i < kRows * kPhases; ++i)
    sums[i / kPhases][i % kPhases] = sweep.is_first ? Floats{} : load<Floats>(sum_at(i / kPhases, i % kPhases));

  const char* upcoming = sweep.upcoming.data + chunk * sizeof(typename Encoding::Codes);
  for (int64_t input = 0; input < sweep.depth; ++input, reader.next_row(), upcoming += sweep.upcoming.stride) {
    prefetch_line(upcoming);
    Floats weights[kPhases];
    reader.dequantise(reader.template codes<kWhole>(0, chunk), 0, chunk, weights);
    MOESAIC_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = broadcast(load<float>(sweep.inputs + row * sweep.input_stride + input));
      MOESAIC_UNROLL
      for (int phase = 0; phase < kPhases; ++phase) sums[row][phase] += factor * weights[phase];
    }
  }

  MOESAIC_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (sweep.is_last) zip(sums[row]);
    MOESAIC_UNROLL
    for (int phase = 0; phase < kPhases; ++phase) store(sum_at(row, phase), sums[row][phase]);
  }
}

template <class Encoding, int kRows>
[[gnu::noinline, gnu::flatten]] void add_rows(const Reader<Encoding> reader, const Sweep sweep) {
  const int64_t whole_chunks = reader.whole_chunks();
  for (int64_t chunk = 0; chunk < whole_chunks; ++chunk) add_chunk<Encoding, kRows, true>(reader, sweep, chunk);
  if (whole_chunks < reader.chunks()) add_chunk<Encoding, kRows, false>(reader, sweep, whole_chunks);
}

template <class Encoding>
void multiply_block(const BlockProduct& product) {
  const Reader<Encoding> reader(product.weights, product.block);
  const Batch& batch = product.batch;
  const Range inputs = product.block.inputs;
  const Rectangle upcoming = product.upcoming;
  for (int64_t first = 0; first < inputs.size; first += kDepth) {
    for (int64_t row = 0; row < batch.rows; row += kGroup) {
      const Sweep sweep = {
          .inputs = reinterpret_cast<const float*>(batch.at(row, 0)) + inputs.first + first,
          .input_stride = batch.vectors * kLanes,
          .depth = smaller(kDepth, inputs.size - first),
          .sums = {product.sums.at(row, 0), product.sums.stride},
          .is_first = inputs.first + first == 0,
          .is_last = inputs.first + first + kDepth >= product.weights.stack().inputs,
          .upcoming = {.data = upcoming.data + first * upcoming.stride, .stride = upcoming.stride},
      };
      with_count<kGroup>(batch.rows - row,
                         [&](auto rows) { add_rows<Encoding, rows>(reader.rows_from(first, 1), sweep); });
    }
  }
}

}  // namespace

Method axpy_method(const WeightStack& weights) {
  Method method = with_plain_encoding(
      weights, []<class Encoding>(Encoding) { return staged_for<Fp32Arithmetic, 1>(1, multiply_block<Encoding>); });
  method.granule = kGranule;
  method.strip_outputs = method.block_outputs = smaller(kWidestStrip, round_up(larger(weights.outputs, 1), kGranule));
  method.block_inputs = round_up(8 * kBlockBytes / (method.block_outputs * StoredWeights::bits(weights)), kDepth);
  return method;
}

}  // namespace moesaic::cpu::MOESAIC_ISA
