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
constexpr int64_t kShallowWords = 32;
constexpr int64_t kCachedBatchBytes = 524288;

// Where a block's panels lie, one after another.
template <class Arithmetic>
struct Panels {
  static constexpr int kVectors = PanelKernel<Arithmetic>::kVectors;

  Words* data;
  int64_t words;

  // `vector` counts outputs in vectors.
  [[nodiscard]] MOESAIC_INLINE Words& at(int64_t word, uint64_t vector) const {
    return data[(vector / kVectors * words + word) * kVectors + vector % kVectors];
  }
};

// Stored rows are outputs: transposes squares of words, and leaves the inputs in the order of phases.
template <class Encoding, class Arithmetic>
struct OutputRowsPacker {
  static constexpr int kPhases = Encoding::kPhases;
  static constexpr int kOperands = kPhases / Arithmetic::kDepth;

  template <bool kWhole>
  static MOESAIC_INLINE void pack_chunk(const Reader<Encoding>& reader, int64_t first_row, int64_t chunk, Words* out,
                                        Prefetcher& prefetcher) {
    Words squares[kOperands][kLanes];
    const auto row_of = [&](int lane) {
      return kWhole ? first_row + lane : smaller(first_row + lane, reader.rows() - 1);
    };
    if constexpr (Encoding::kScaled) {
      for (int lane = 0; lane < kLanes; ++lane) {
        Floats phases[kPhases];
        reader.dequantise(reader.template codes<kWhole>(row_of(lane), chunk), row_of(lane), chunk, phases);
        MOESAIC_UNROLL
        for (int i = 0; i < kOperands; ++i) squares[i][lane] = Arithmetic::operand(phases, i);
      }
    } else {
      MOESAIC_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        squares[0][lane] =
            Arithmetic::operand(reader.encoding(), reader.template codes<kWhole>(row_of(lane), chunk), 0);
      }
    }
    for (const auto& rows : squares) {
      Words square[kLanes];
      MOESAIC_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = rows[lane];
      transpose(square);
      MOESAIC_UNROLL
      for (int word = 0; word < kLanes; ++word, out += Panels<Arithmetic>::kVectors) *out = square[word];
      prefetcher.step();
    }
  }

  [[gnu::flatten]] static void pack(const BlockProduct& product, Panels<Arithmetic> panels,
                                    Prefetcher& shared_prefetcher) {
    const Reader<Encoding> reader(product.weights, product.block);
    Prefetcher prefetcher = shared_prefetcher;
    for (int64_t row = 0; row < round_up(reader.rows(), PanelKernel<Arithmetic>::kOutputs); row += kLanes) {
      const int64_t whole_chunks = row + kLanes <= reader.rows() ? reader.whole_chunks() : 0;
      for (int64_t chunk = 0; chunk < reader.chunks(); ++chunk) {
        Words* out = &panels.at(chunk * kOperands * kLanes, row / kLanes);
        if (chunk < whole_chunks) {
          pack_chunk<true>(reader, row, chunk, out, prefetcher);
        } else {
          pack_chunk<false>(reader, row, chunk, out, prefetcher);
        }
      }
    }
    shared_prefetcher = prefetcher;
  }
};

// Stored rows are inputs: lanes already run along the outputs, and inputs keep their order.
template <class Encoding, class Arithmetic>
struct InputRowsPacker {
  static constexpr int kDepth = Arithmetic::kDepth;
  static constexpr int kPhases = kDepth;
  static constexpr int kVectors = Encoding::kPhases;  // of outputs in a chunk

  // Rows past the last input are zero.
  static MOESAIC_INLINE void pack_chunk(const Reader<Encoding>& reader, int64_t first_row, int64_t chunk,
                                        Words (&out)[kVectors]) {
#ifdef __AVX512BF16__
    if constexpr (std::is_same_v<Encoding, Bf16Pairs>) {
      const auto read = [&](int64_t row) {
        return bit_cast<Shorts>(row < reader.rows() ? reader.codes(row, chunk) : Words{});
      };
      const Shorts low = read(first_row);
      const Shorts high = read(first_row + 1);
      out[0] = bit_cast<Words>(shuffle<zipped_lanes<2 * kLanes, 0>>(low, high));
      out[1] = bit_cast<Words>(shuffle<zipped_lanes<2 * kLanes, 1>>(low, high));
    } else
#endif
    {
      Floats rows[kDepth][kVectors] = {};
      MOESAIC_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        const int64_t row = first_row + i;
        if (row >= reader.rows()) continue;
        reader.dequantise(reader.codes(row, chunk), row, chunk, rows[i]);
        zip(rows[i]);
      }
      MOESAIC_UNROLL
      for (int i = 0; i < kVectors; ++i) out[i] = Arithmetic::operand({rows[0][i], rows[kDepth - 1][i]}, 0);
    }
  }

  [[gnu::flatten]] static void pack(const BlockProduct& product, Panels<Arithmetic> panels,
                                    Prefetcher& shared_prefetcher) {
    const Reader<Encoding> reader(product.weights, product.block);
    Prefetcher prefetcher = shared_prefetcher;
    const int64_t vectors = round_up(product.block.outputs.size, PanelKernel<Arithmetic>::kOutputs) / kLanes;
    int64_t unpaced = 0;
    for (int64_t word = 0; word < panels.words; ++word) {
      for (int64_t chunk = 0; chunk < reader.chunks(); ++chunk) {
        Words operands[kVectors];
        pack_chunk(reader, word * kDepth, chunk, operands);
        MOESAIC_UNROLL
        for (int i = 0; i < kVectors; ++i) panels.at(word, chunk * kVectors + i) = operands[i];
      }
      for (int64_t vector = reader.chunks() * kVectors; vector < vectors; ++vector) panels.at(word, vector) = Words{};
      for (unpaced += vectors; unpaced >= kLanes; unpaced -= kLanes) prefetcher.step();
    }
    shared_prefetcher = prefetcher;
  }
};

// Any strides and any blocks of scales, one weight at a time.
struct ElementPacker {
  static constexpr int kPhases = 1;

  static void pack(const BlockProduct& product, Panels<Fp32Arithmetic> panels, Prefetcher& /*prefetcher*/) {
    const auto& [expert, outputs, inputs] = product.block;
    for (int64_t output = 0; output < PanelKernel<Fp32Arithmetic>::kOutputs; ++output) {
      for (int64_t input = 0; input < panels.words; ++input) {
        const bool inside = output < outputs.size && input < inputs.size;
        const float weight =
            inside ? weight_at(product.weights.stack(), expert, outputs.first + output, inputs.first + input) : 0.F;
        panels.at(input, output / kLanes)[output % kLanes] = bit_cast<uint32_t>(weight);
      }
    }
  }
};

template <class Packer, class Arithmetic>
void multiply_block(const BlockProduct& product) {
  using Kernel = PanelKernel<Arithmetic>;
  const Batch& batch = product.batch;
  const auto& [expert, outputs, inputs] = product.block;
  const Panels<Arithmetic> panels{product.panels, round_up(inputs.size, Packer::kPhases * kLanes) / Arithmetic::kDepth};

  // Packers step once for each kLanes vectors that they write.
  const int64_t words = ceil_div(outputs.size, Kernel::kOutputs) * panels.words;
  const int64_t steps =
      words * Kernel::kVectors / kLanes + words / Kernel::kWordsPerStep * ceil_div(batch.rows, Kernel::kRows);
  Prefetcher prefetcher(product.upcoming, steps);
  Packer::pack(product, panels, prefetcher);

  for (int64_t output = 0; output < outputs.size; output += Kernel::kOutputs) {
    for (int64_t row = 0; row < batch.rows; row += Kernel::kRows) {
      const PanelProduct tile = {
          .rows = batch.at(row, inputs.first / (Arithmetic::kDepth * kLanes)),
          .panel = &panels.at(0, output / kLanes),
          .vectors = panels.words / kLanes,
          .sums = {product.sums.at(row, output), product.sums.stride},
          .accumulate = inputs.first > 0,
      };
      Kernel::multiply(batch.rows - row, tile, prefetcher);
    }
  }
}

template <class Packer, class Arithmetic>
Method method_of() {
  using Kernel = PanelKernel<Arithmetic>;
  Method method = staged_for<Arithmetic, Packer::kPhases>(Kernel::kRows, multiply_block<Packer, Arithmetic>);
  method.strip_outputs = method.block_outputs = Kernel::kOutputs;
  method.block_inputs = Kernel::kWords * Arithmetic::kDepth;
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
    method.strip_outputs = method.block_outputs = kWideStrip;
    if (rows <= kFewRows) method.block_inputs = kShallowWords * method.depth;
  } else if (rows * weights.inputs * 4 / method.depth > kCachedBatchBytes) {
    method.strip_outputs = kWideStrip;
  }
  return method;
}

}  // namespace moesaic::cpu::MOESAIC_ISA
