// The product for many rows, which goes at the speed of the multipliers.
//
//   block of weights --decode, scale, turn--> panels in cache --+
//                                                               +--PanelKernel--> sums
//   each group of the batch's rows -----------------------------+
//
// A packer is the first arrow, for one way in which weights can lie.
#include "cpu/simd/panel_kernels.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr int64_t kWideStrip = 256;
constexpr int64_t kCachedBatchBytes = 262144;
constexpr int64_t kBlockBytes = 131072;

// Limits on a block of transposed weights.
constexpr int64_t kWidestStrip = 2048;
constexpr int64_t kMostSums = 32768;
constexpr int64_t kBlockWords = 16384;

// Panels that lie one after another.
template <class Arithmetic>
struct Panels {
  static constexpr int kVectors = PanelKernel<Arithmetic>::kVectors;

  Words* data;
  int64_t first_word;  // within the block
  int64_t words;

  // `vector` counts outputs in vectors.
  [[nodiscard]] MOESAIC_INLINE Words& at(int64_t word, int64_t vector) const {
    return data[(vector / kVectors * words + word) * kVectors + vector % kVectors];
  }
};

// A packer is made for a block. pack() fills panels with the kOutputs outputs from `first` on, and steps
// the prefetcher once for each kLanes vectors that it writes. Its kPhases is the order of the inputs.

// Stored rows are outputs: transposes squares of words, and leaves the inputs in the order of phases.
// Codes are decoded afterwards if they are fewer words before.
template <class Encoding, class Arithmetic>
class OutputRowsPacker {
 public:
  static constexpr int kPhases = Encoding::kPhases;
  static constexpr int kOutputs = PanelKernel<Arithmetic>::kOutputs;

  explicit OutputRowsPacker(const BlockProduct& product) : reader_(product.weights, product.block) {
    if constexpr (Encoding::kScaled) product.weights.turn_scales(product.block);
  }

  [[gnu::flatten]] void pack(int64_t first, Panels<Arithmetic> panels, Prefetcher& shared_prefetcher) const {
    Prefetcher prefetcher = shared_prefetcher;
    // Outputs past the block's last one may hold anything.
    for (int64_t row = first; row < smaller(first + kOutputs, reader_.rows()); row += kLanes) {
      const int64_t rows = reader_.rows() - row;
      const Reader<Encoding> reader = reader_.rows_from(row, 1);
      const int64_t whole_chunks = rows >= kLanes ? reader.whole_chunks() : 0;
      for (int64_t word = 0; word < panels.words; word += kChunkWords) {
        const int64_t chunk = (panels.first_word + word) / kChunkWords;
        Words square[kLanes];
        if (chunk < whole_chunks) {
          read_square<true>(reader, kLanes, chunk, square);
        } else {
          read_square<false>(reader, rows, chunk, square);
        }
        transpose(square);
        write_square(reader, chunk, square, &panels.at(word, 0) + (row - first) / kLanes, prefetcher);
      }
    }
    shared_prefetcher = prefetcher;
  }

 private:
  static constexpr int kOperands = kPhases / Arithmetic::kDepth;
  static constexpr int64_t kChunkWords = int64_t{kOperands} * kLanes;
  static constexpr int64_t kVectors = kOutputs / kLanes;

  template <bool kWhole>
  static MOESAIC_INLINE void read_square(Reader<Encoding> row, int64_t rows, int64_t chunk, Words (&square)[kLanes]) {
    MOESAIC_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto codes = row.template codes<kWhole>(0, chunk);
      if constexpr (kOperands > 1) {
        square[lane] = codes;
      } else {
        square[lane] = Arithmetic::operand(row.encoding(), codes, 0);
      }
      if (lane + 1 < rows) row.next_row();
    }
  }

  static MOESAIC_INLINE void write_square(const Reader<Encoding>& reader, int64_t chunk, const Words (&square)[kLanes],
                                          Words* out, Prefetcher& prefetcher) {
    MOESAIC_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) out[lane * kVectors] = square[lane];
    if constexpr (kOperands > 1) {
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) {
        Floats phases[kPhases];
        reader.dequantise_lane(out[lane * kVectors], chunk, lane, phases);
        MOESAIC_UNROLL
        for (int64_t i = 0; i < kOperands; ++i) out[(i * kLanes + lane) * kVectors] = Arithmetic::operand(phases, i);
      }
    }
    for (int i = 0; i < kOperands; ++i) prefetcher.step();
  }

  Reader<Encoding> reader_;
};

// Stored rows are inputs: lanes already run along the outputs, and inputs keep their order.
template <class Encoding, class Arithmetic>
class InputRowsPacker {
  static constexpr int kDepth = Arithmetic::kDepth;
  static constexpr int kChunkVectors = Encoding::kPhases;
  static constexpr int kVectors = larger(kChunkVectors, Panels<Arithmetic>::kVectors);
  static constexpr int kChunks = kVectors / kChunkVectors;

 public:
  static constexpr int kPhases = kDepth;
  static constexpr int kOutputs = kVectors * kLanes;

  explicit InputRowsPacker(const BlockProduct& product) : reader_(product.weights, product.block) {}

  [[gnu::flatten]] void pack(int64_t first, Panels<Arithmetic> panels, Prefetcher& shared_prefetcher) const {
    const Reader<Encoding> reader = reader_;
    Prefetcher prefetcher = shared_prefetcher;
    const int64_t chunk = first / kOutputs * kChunks;
    const int64_t whole_words = chunk + kChunks <= reader.whole_chunks() ? reader.rows() / kDepth : 0;
    for (int64_t word = 0; word < panels.words; ++word) {
      if (panels.first_word + word < whole_words) [[likely]] {
        pack_word<true>(reader, word, chunk, panels);
      } else {
        pack_word<false>(reader, word, chunk, panels);
      }
      if (word * kVectors % kLanes == 0) prefetcher.step();
    }
    shared_prefetcher = prefetcher;
  }

 private:
  // What lies outside the block is zero.
  template <bool kWhole>
  static MOESAIC_INLINE void pack_word(const Reader<Encoding>& reader, int64_t word, int64_t first_chunk,
                                       Panels<Arithmetic> panels) {
    MOESAIC_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int64_t chunk = first_chunk + i;
      const int64_t row = (panels.first_word + word) * kDepth;
      const int64_t rows = kWhole ? kDepth : chunk < reader.chunks() ? reader.rows() - row : 0;
      Words operands[kChunkVectors];
      read_chunk<kWhole>(reader, row, rows, chunk, operands);
      MOESAIC_UNROLL
      for (int j = 0; j < kChunkVectors; ++j) panels.at(word, i * kChunkVectors + j) = operands[j];
    }
  }

  template <bool kWhole>
  static MOESAIC_INLINE void read_chunk(const Reader<Encoding>& reader, int64_t row, int64_t rows, int64_t chunk,
                                        Words (&out)[kChunkVectors]) {
    if constexpr (!Encoding::kScaled && kDepth == 2) {
      const auto low = bit_cast<Shorts>(rows > 0 ? reader.template codes<kWhole>(row, chunk) : Words{});
      const auto high = bit_cast<Shorts>(rows > 1 ? reader.template codes<kWhole>(row + 1, chunk) : Words{});
      pair_up(low, high, out);
    } else {
      Floats values[kDepth][kChunkVectors] = {};
      MOESAIC_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i >= rows) continue;
        reader.dequantise(reader.template codes<kWhole>(row + i, chunk), row + i, chunk, values[i]);
        zip(values[i]);
      }
      MOESAIC_UNROLL
      for (int i = 0; i < kChunkVectors; ++i) out[i] = Arithmetic::operand({values[0][i], values[kDepth - 1][i]}, 0);
    }
  }

  Reader<Encoding> reader_;
};

// Any strides and any blocks of scales, one weight at a time.
class ElementPacker {
 public:
  static constexpr int kPhases = 1;
  static constexpr int kOutputs = PanelKernel<Fp32Arithmetic>::kOutputs;

  explicit ElementPacker(const BlockProduct& product) : weights_(product.weights.stack()), block_(product.block) {}

  void pack(int64_t first, Panels<Fp32Arithmetic> panels, Prefetcher& /*prefetcher*/) const {
    for (int i = 0; i < kOutputs; ++i) {
      const int64_t output = block_.outputs.first + first + i;
      for (int64_t word = 0; word < panels.words; ++word) {
        const int64_t input = block_.inputs.first + panels.first_word + word;
        const bool inside = output < block_.outputs.end() && input < block_.inputs.end();
        const float weight = inside ? weight_at(weights_, block_.expert, output, input) : 0.F;
        panels.at(word, i / kLanes)[i % kLanes] = bit_cast<uint32_t>(weight);
      }
    }
  }

 private:
  const WeightStack& weights_;
  Block block_;
};

template <class Packer, class Arithmetic>
void multiply_block(const BlockProduct& product) {
  using Kernel = PanelKernel<Arithmetic>;
  const Batch& batch = product.batch;
  const auto& [expert, outputs, inputs] = product.block;
  const int64_t words = round_up(inputs.size, Packer::kPhases * kLanes) / Arithmetic::kDepth;
  const int64_t panel_words = ceil_div(outputs.size, Kernel::kOutputs) * words;
  const int64_t steps = panel_words * Kernel::kVectors / kLanes +
                        panel_words / Kernel::kWordsPerStep * ceil_div(batch.rows, Kernel::kRows);
  Prefetcher prefetcher(product.upcoming, steps);
  const Packer packer(product);

  for (int64_t word = 0; word < words; word += Kernel::kWords) {
    const Panels<Arithmetic> panels{product.panels, word, smaller(Kernel::kWords, words - word)};
    const int64_t vector = (inputs.first / Arithmetic::kDepth + word) / kLanes;
    for (int64_t output = 0; output < outputs.size; output += Kernel::kOutputs) {
      if (output % Packer::kOutputs == 0) packer.pack(output, panels, prefetcher);
      for (int64_t row = 0; row < batch.rows; row += Kernel::kRows) {
        const PanelProduct tile = {
            .rows = batch.at(row, vector),
            .panel = &panels.at(0, output % Packer::kOutputs / kLanes),
            .words = panels.words,
            .sums = {product.sums.at(row, output), product.sums.stride},
            .accumulate = vector > 0,
        };
        Kernel::multiply(batch.rows - row, tile, prefetcher);
      }
    }
  }
}

template <class Packer, class Arithmetic>
Method method_of() {
  using Kernel = PanelKernel<Arithmetic>;
  Method method = staged_for<Arithmetic, Packer::kPhases>(Kernel::kRows, multiply_block<Packer, Arithmetic>);
  method.strip_outputs = method.block_outputs = method.granule = Kernel::kOutputs;
  method.block_inputs = Kernel::kWords * Arithmetic::kDepth;
  method.panel_bytes = 4 * Packer::kOutputs * Kernel::kWords;
  return method;
}

}  // namespace

Method panel_method(const WeightStack& weights, bool in_bf16, bool has_chunks, int64_t rows) {
  if (!has_chunks) return method_of<ElementPacker, Fp32Arithmetic>();
  const bool transposed = StoredWeights::is_transposed(weights);
  Method method = with_encoding(weights, in_bf16, [&]<class Encoding, class Arithmetic>(Encoding, Arithmetic) {
    return transposed ? method_of<InputRowsPacker<Encoding, Arithmetic>, Arithmetic>()
                      : method_of<OutputRowsPacker<Encoding, Arithmetic>, Arithmetic>();
  });
  if (transposed) {
    // Memory wants long runs of a stored row, so a block is as wide as the cache allows its sums to be.
    // Many rows want it deep instead, to load and store those sums less often.
    method.granule = kWideStrip;
    const int64_t widest = larger(kWideStrip, smaller(kWidestStrip, kMostSums / rows / kWideStrip * kWideStrip));
    method.strip_outputs = method.block_outputs = smaller(widest, round_up(larger(weights.outputs, 1), kWideStrip));
    const int64_t words = round_up(larger(kBlockWords / method.block_outputs, rows), kLanes);
    method.block_inputs = smaller(method.block_inputs, words * method.depth);
  } else {
    // A block is as deep as the second cache allows, since whole stored rows are one run for memory. If the
    // batch outgrows that cache, each slice of it serves a whole strip before the next.
    const int64_t batch_inputs = kCachedBatchBytes / (4 * rows) * method.depth;
    const int64_t block_inputs = 8 * kBlockBytes / (method.block_outputs * StoredWeights::bits(weights));
    method.strip_outputs = kWideStrip;
    method.block_inputs *= larger(1, smaller(batch_inputs, block_inputs) / method.block_inputs);
  }
  return method;
}

}  // namespace moesaic::cpu::MOESAIC_ISA
