#include "cpu/simd/reader.h"

#include "cpu/simd/transpose.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

int codes_per_lane(const WeightStack& weights) { return 4 * codes_per_byte(weights.format); }

// Has room for a whole chunk from any lane on.
int64_t lane_table_size(const WeightStack& weights) {
  return round_up(ceil_div(weights.data.first.columns, 4), kLanes) + kLanes;
}

// Reads one byte for each lane, and extends its sign.
MOESAIC_INLINE HalfWords widen_signed_bytes(const uint8_t* bytes) {
#ifdef __AVX512F__
  return bit_cast<HalfWords>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(bytes), HalfWords);
#endif
}

template <DType kDType>
MOESAIC_INLINE Floats load_numbers(const char* address) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(address);
  if constexpr (kDType == DType::kFloat8E8M0) {
    return decode_e8m0(widen_bytes(bytes));
  } else if constexpr (kDType == DType::kFloat8E4M3) {
    // The same bits make an fp16 number that is 256 times smaller.
    const auto codes = widen_signed_bytes(bytes);
    const HalfWords halves = codes << 7 & 0xbfff;
    return widen_fp16((codes & 0x7f) == 0x7f ? codes | 0x7e00 : halves) * 256.F;
  } else if constexpr (kDType == DType::kInt8) {
    return to_floats(signed_byte(bit_cast<Ints>(widen_bytes(bytes))));
  } else {
    return Plain<kDType>().phase(load<typename Plain<kDType>::Codes>(bytes), 0);
  }
}

// Writes factor * numbers[row, column] for a rectangle, and anything up to a vector past each row.
// Prefetches the rectangle below it, which a later block will ask for.
template <DType kDType>
void decode_numbers(const Matrix& numbers, Range rows, Range columns, float factor, float* out, int64_t out_stride) {
  constexpr int64_t kSize = element_size(kDType);
  const auto* data = static_cast<const char*>(numbers.data);
  const int64_t row_stride = numbers.row_stride;
  const int64_t column_stride = numbers.column_stride;
  // A vector may run into the next row, but not out of the matrix.
  const bool contiguous = column_stride == 1 || numbers.columns == 1;
  const int64_t end = contiguous ? numbers.index(numbers.rows - 1, numbers.columns - 1) + 1 : 0;
  for (int64_t row = rows.first; row < rows.end(); ++row, out += out_stride) {
    const int64_t first = row * row_stride + columns.first * column_stride;
    const int64_t readable = smaller(columns.size, end - first - (kLanes - 1));
    const char* source = data + first * kSize;
    int64_t column = 0;
    for (; column < readable; column += kLanes) {
      prefetch_line(source + (rows.size * row_stride + column) * kSize);
      store(out + column, factor * load_numbers<kDType>(source + column * kSize));
    }
    for (; column < columns.size; column += kLanes) {
      char gathered[kLanes * kSize] = {};
      for (int64_t i = 0; i < smaller(kLanes, columns.size - column); ++i)
        memcpy(gathered + i * kSize, source + (column + i) * column_stride * kSize, kSize);
      store(out + column, factor * load_numbers<kDType>(gathered));
    }
  }
}

auto decoder_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E8M0: return decode_numbers<DType::kFloat8E8M0>;
    case DType::kFloat8E4M3: return decode_numbers<DType::kFloat8E4M3>;
    case DType::kBFloat16: return decode_numbers<DType::kBFloat16>;
    case DType::kFloat16: return decode_numbers<DType::kFloat16>;
    default: return decode_numbers<DType::kFloat32>;
  }
}

}  // namespace

bool StoredWeights::is_transposed(const WeightStack& weights) {
  if (weights.format != Format::kPlain) return weights.transposed;
  return weights.data.first.column_stride != 1 && weights.data.first.row_stride == 1;
}

bool StoredWeights::has_chunks(const WeightStack& weights, int64_t second_start) {
  const bool contiguous = weights.data.first.column_stride == 1;
  if (weights.format == Format::kPlain) return contiguous || is_transposed(weights);
  const int codes = codes_per_lane(weights);
  return contiguous && shares_scale(weights, codes) && (!weights.transposed || second_start % codes == 0);
}

int64_t StoredWeights::bits(const WeightStack& weights) {
  return weights.format == Format::kPlain ? 8 * element_size(weights.data.first.dtype)
                                          : 8 / codes_per_byte(weights.format);
}

int64_t StoredWeights::scratch_bytes(const WeightStack& weights, int64_t outputs, int64_t inputs) {
  if (weights.format == Format::kPlain) return 0;
  const int64_t rows = weights.transposed ? inputs : outputs;
  const int64_t blocks = (weights.transposed ? outputs : inputs) / weights.block_columns + 2;
  return 4 * (lane_table_size(weights) + 2 * (rows * round_up(blocks, kLanes) + kLanes));
}

StoredWeights::StoredWeights(const WeightStack& weights, char* scratch, int64_t scratch_bytes)
    : weights_(weights), transposed_(is_transposed(weights)) {
  if (weights.format == Format::kPlain) return;
  const int64_t lanes = lane_table_size(weights);
  lane_blocks_ = reinterpret_cast<uint32_t*>(scratch);
  scales_ = reinterpret_cast<float*>(scratch) + lanes;
  zeros_ = scales_ + (scratch_bytes / 4 - lanes) / 2;

  const int64_t last_column = larger((transposed_ ? weights.outputs : weights.inputs) - 1, 0);
  const int codes = codes_per_lane(weights);
  for (int64_t lane = 0; lane < smaller(lanes, last_column / codes + kLanes); ++lane) {
    lane_blocks_[lane] = block_column_of(weights, smaller(lane * codes, last_column));
  }
}

Rectangle StoredWeights::codes(const Block& block) const {
  const Matrix matrix = weights_.data[block.expert];
  const bool plain = weights_.format == Format::kPlain;
  const int64_t size = element_size(matrix.dtype);
  const int64_t bits = StoredWeights::bits(weights_);
  const int64_t stride = (plain && transposed_ ? matrix.column_stride : matrix.row_stride) * size;
  const char* corner =
      static_cast<const char*>(matrix.data) + rows(block).first * stride + columns(block).first * bits / 8;
  return {corner, rows(block).size, ceil_div(columns(block).size * bits, 8), stride};
}

Range StoredWeights::scale_columns(const Block& block) const {
  const int64_t first = block_column_of(weights_, columns(block).first);
  return {first, block_column_of(weights_, columns(block).end() - 1) + 1 - first};
}

StoredWeights::Scales StoredWeights::decode_scales(const Block& block) const {
  const Range blocks = scale_columns(block);
  const Range all = rows(block);
  const int64_t stride = round_up(blocks.size, kLanes);
  const Matrix scales = weights_.scales[block.expert];
  const Matrix zeros = weights_.zeros ? weights_.zeros[block.expert] : Matrix();

  // A run of rows shares a global scale, and either has one row of scales each or shares that too.
  for (int64_t row = all.first, run = 0; row < all.end(); row += run) {
    const int64_t row_in_part = row % weights_.rows_per_part;
    const int64_t block_row = block_row_of(weights_, row);
    run = smaller(all.end() - row, weights_.rows_per_part - row_in_part);
    const bool shared = weights_.block_rows > 1;
    if (shared) run = smaller(run, weights_.block_rows - (row_in_part + weights_.row_offset) % weights_.block_rows);

    const auto decode = [&](auto decoder, const Matrix& numbers, float factor, float* all_out) {
      float* out = all_out + (row - all.first) * stride;
      decoder(numbers, {block_row, shared ? 1 : run}, blocks, factor, out, stride);
      for (int64_t i = stride; shared && i < run * stride; i += kLanes) store(out + i, load<Floats>(out + i - stride));
    };
    decode(decoder_of(scales.dtype), scales, global_scale_of(weights_, block.expert, row), scales_);
    if (zeros) decode(decode_numbers<DType::kInt8>, zeros, 1.F, zeros_);
  }
  return {scales_,
          zeros ? zeros_ : nullptr,
          lane_blocks_ + columns(block).first / codes_per_lane(weights_),
          -blocks.first,
          stride,
          blocks.first};
}

void StoredWeights::turn_scales(const Block& block) const {
  const int64_t stride = round_up(scale_columns(block).size, kLanes);
  for (int table = 0; table < (weights_.zeros ? 2 : 1); ++table) {
    for (int64_t row = 0; row < rows(block).size; row += kLanes) {
      for (int64_t column = 0; column < stride; column += kLanes) {
        float* corner = (table == 0 ? scales_ : zeros_) + row * stride + column;
        Words square[kLanes];
        MOESAIC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(corner + i * stride);
        transpose(square);
        MOESAIC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(corner + i * stride, square[i]);
      }
    }
  }
}

}  // namespace moesaic::cpu::MOESAIC_ISA
