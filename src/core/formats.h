// How weights are decoded, for every back end. moesaic/weights.h defines the layout.
//
// "Row" and "column" always mean those of the stored matrix, in elements and not in bytes. They are
// the product's outputs and inputs unless WeightStack::transposed is set.
#pragma once

#include "core/matrix.h"

namespace moesaic {

MOESAIC_INLINE float from_e4m3(uint32_t byte) {
  constexpr uint32_t kRebias = (127U - 7U) << 23;
  const uint32_t bits = byte & 0x7fU;
  const float magnitude = bits < 8 ? static_cast<float>(bits) * 0x1p-9F : bit_cast<float>((bits << 20) + kRebias);
  if (bits == 0x7f) return quiet_nan();
  return (byte & 0x80U) != 0 ? -magnitude : magnitude;
}

// Byte 0 is 2^-127, which fp32 holds as a subnormal.
MOESAIC_INLINE float from_e8m0(uint32_t byte) {
  if (byte == 0xff) return quiet_nan();
  return bit_cast<float>(byte == 0 ? 1U << 22 : byte << 23);
}

// A number from the low bits of a word. `dtype` is fp32, bf16, fp16, e4m3 or e8m0.
MOESAIC_INLINE float widen_float(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kBFloat16) [[likely]] {
    return bit_cast<float>(dtype == DType::kFloat32 ? bits : bits << 16);
  }
  return dtype == DType::kFloat16 ? from_fp16(bits) : dtype == DType::kFloat8E8M0 ? from_e8m0(bits) : from_e4m3(bits);
}

MOESAIC_INLINE float load_scale(const void* data, DType dtype, int64_t index) {
  return element_size(dtype) == 1 ? widen_float(static_cast<const uint8_t*>(data)[index], dtype)
                                  : load_float(data, dtype, index);
}

// The policy of a quantised format: the width of a code, and the number that it stands for before
// zero point and scale. That number is exact in bf16 and in fp16. The 4-bit formats decode in constant
// expressions, so a kernel can derive a lookup table from its policy.
template <Format kFormat>
struct Codec;

template <>
struct Codec<Format::kFp8> {
  static constexpr Format kFormat = Format::kFp8;
  static constexpr int kBits = 8;
  static MOESAIC_INLINE float decode(uint32_t code) { return from_e4m3(code); }
};

template <>
struct Codec<Format::kInt8> {
  static constexpr Format kFormat = Format::kInt8;
  static constexpr int kBits = 8;
  static MOESAIC_INLINE constexpr float decode(uint32_t code) { return static_cast<std::int8_t>(code); }
};

template <>
struct Codec<Format::kFp4> {
  static constexpr Format kFormat = Format::kFp4;
  static constexpr int kBits = 4;
  static MOESAIC_INLINE constexpr float decode(uint32_t code) {
    constexpr uint32_t kHalves = 0xc8643210;  // nibble i is twice the magnitude of code i
    const float magnitude = 0.5F * static_cast<float>(kHalves >> (4 * (code & 7U)) & 15U);
    return (code & 8U) != 0 ? -magnitude : magnitude;
  }
};

template <>
struct Codec<Format::kInt4> {
  static constexpr Format kFormat = Format::kInt4;
  static constexpr int kBits = 4;
  static MOESAIC_INLINE constexpr float decode(uint32_t code) { return static_cast<float>(code) - 8; }
};

// Calls visit(Codec<format>{}). `format` is not kPlain. Being constexpr lets both host and device pass their lambdas.
template <class Visitor>
constexpr __attribute__((always_inline)) decltype(auto) with_codec(Format format, Visitor&& visit) {
  switch (format) {
    case Format::kFp8: return visit(Codec<Format::kFp8>{});
    case Format::kInt8: return visit(Codec<Format::kInt8>{});
    case Format::kFp4: return visit(Codec<Format::kFp4>{});
    default: return visit(Codec<Format::kInt4>{});
  }
}

// `format` is not kPlain.
MOESAIC_INLINE constexpr int codes_per_byte(Format format) {
  return format == Format::kFp4 || format == Format::kInt4 ? 2 : 1;
}

// Code `index` of a little-endian word or byte of packed codes.
template <class Policy, class Word>
MOESAIC_INLINE constexpr uint32_t unpack(Word word, int index) {
  return static_cast<uint32_t>(word >> (index * Policy::kBits)) & ((1U << Policy::kBits) - 1);
}

// What the codes of one block stand for.
struct BlockScale {
  float scale = 1;
  float zero = 0;

  [[nodiscard]] MOESAIC_INLINE float apply(float decoded) const { return (decoded - zero) * scale; }
};

// The scales along one stored row. A kernel keeps this for the whole row.
struct RowScales {
  const void* scales = nullptr;
  const std::int8_t* zeros = nullptr;  // optional
  int64_t scale_stride = 0;
  int64_t zero_stride = 0;
  DType dtype = DType::kNone;
  float global = 1;

  // The block's own scale, without the global one.
  [[nodiscard]] MOESAIC_INLINE float scale(int64_t block) const {
    return load_scale(scales, dtype, block * scale_stride);
  }
  [[nodiscard]] MOESAIC_INLINE float zero(int64_t block) const {
    return zeros == nullptr ? 0.F : static_cast<float>(zeros[block * zero_stride]);
  }
  MOESAIC_INLINE BlockScale operator[](int64_t block) const { return {scale(block) * global, zero(block)}; }
};

// Rows, columns and offsets are checked to sum to less than 2^31, so the divisions below are 32-bit.

MOESAIC_INLINE int32_t part_of(const WeightStack& w, int64_t row) {
  return static_cast<int32_t>(row) / w.by_rows_per_part;
}

// The row of `scales` and `zeros` that serves a stored row.
MOESAIC_INLINE int32_t block_row_of(const WeightStack& w, int64_t row) {
  const int32_t part = part_of(w, row);
  const int32_t row_in_part = static_cast<int32_t>(row) - part * w.rows_per_part;
  return part * w.blocks_per_part + (row_in_part + w.row_offset) / w.by_block_rows;
}

MOESAIC_INLINE int32_t block_column_of(const WeightStack& w, int64_t column) {
  return (static_cast<int32_t>(column) + w.column_offset) / w.by_block_columns;
}

MOESAIC_INLINE bool scales_whole_rows(const WeightStack& w) { return w.scales.first.columns == 1; }

// Whether each aligned run of `count` columns lies within one block.
MOESAIC_INLINE bool shares_scale(const WeightStack& w, int32_t count) {
  return w.scales.first.columns <= 1 || (w.block_columns % count == 0 && w.column_offset % count == 0);
}

MOESAIC_INLINE float global_scale_of(const WeightStack& w, int64_t expert, int64_t row) {
  if (!w.global_scales) return 1;
  return static_cast<const float*>(w.global_scales.data)[w.global_scales.index(expert, part_of(w, row))];
}

MOESAIC_INLINE RowScales row_scales(const WeightStack& w, int64_t expert, int64_t row) {
  const int64_t block_row = block_row_of(w, row);
  const Matrix scales = w.scales[expert];
  return {static_cast<const char*>(scales.data) + block_row * scales.row_stride * element_size(scales.dtype),
          w.zeros ? w.zeros[expert].row<const std::int8_t>(block_row) : nullptr,
          scales.column_stride,
          w.zeros.first.column_stride,
          scales.dtype,
          global_scale_of(w, expert, row)};
}

// One element of an expert's matrix of bytes, before zero point and scale.
template <class Policy>
MOESAIC_INLINE float decode_at(const Matrix& bytes, int64_t row, int64_t column) {
  constexpr int kPerByte = 8 / Policy::kBits;
  const uint8_t byte = static_cast<const uint8_t*>(bytes.data)[bytes.index(row, column / kPerByte)];
  return Policy::decode(unpack<Policy>(byte, static_cast<int>(column % kPerByte)));
}

MOESAIC_INLINE float decode_at(Format format, const Matrix& bytes, int64_t row, int64_t column) {
  switch (format) {
    case Format::kFp8: return decode_at<Codec<Format::kFp8>>(bytes, row, column);
    case Format::kInt8: return decode_at<Codec<Format::kInt8>>(bytes, row, column);
    case Format::kFp4: return decode_at<Codec<Format::kFp4>>(bytes, row, column);
    default: return decode_at<Codec<Format::kInt4>>(bytes, row, column);
  }
}

// The weight that multiplies `input` in `output`, for any format, strides and orientation. This is the
// slow reader that a kernel falls back on when its vector loads do not apply.
MOESAIC_INLINE float weight_at(const WeightStack& w, int64_t expert, int64_t output, int64_t input) {
  if (w.format == Format::kPlain) return w.data[expert].at(output, input);
  const int64_t row = w.transposed ? input : output;
  const int64_t column = w.transposed ? output : input;
  const BlockScale block = row_scales(w, expert, row)[block_column_of(w, column)];
  return block.apply(decode_at(w.format, w.data[expert], row, column));
}

}  // namespace moesaic
