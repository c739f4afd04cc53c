// The views that kernels take. Their arguments have been checked, so they carry no device.
#pragma once

#include "core/divisor.h"
#include "core/scalar.h"
#include "moesaic/weights.h"

namespace moesaic {

// A vector is a matrix of one row.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kNone;

  MOESAIC_INLINE explicit operator bool() const { return dtype != DType::kNone; }

  [[nodiscard]] MOESAIC_INLINE int64_t index(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  template <class Element>
  [[nodiscard]] MOESAIC_INLINE Element* row(int64_t row) const {
    return static_cast<Element*>(data) + row * row_stride;
  }
  [[nodiscard]] MOESAIC_INLINE float at(int64_t row, int64_t column) const {
    return load_float(data, dtype, index(row, column));
  }
  [[nodiscard]] MOESAIC_INLINE int64_t int_at(int64_t row, int64_t column) const {
    return load_int(data, dtype, index(row, column));
  }
  MOESAIC_INLINE void set(int64_t row, int64_t column, float value) const {
    store_float(data, dtype, index(row, column), value);
  }

  // Whether every row is a whole number of aligned, contiguous vectors of `bytes` bytes.
  [[nodiscard]] MOESAIC_INLINE bool has_vectors_of(int bytes) const {
    const int64_t size = element_size(dtype);
    return column_stride == 1 && (reinterpret_cast<int64_t>(data) | row_stride * size | columns * size) % bytes == 0;
  }
};

MOESAIC_INLINE Matrix dense(void* data, DType dtype, int64_t rows, int64_t columns) {
  return {data, rows, columns, columns, 1, dtype};
}

// One matrix for each expert.
struct Stack {
  Matrix first;
  int64_t stride = 0;

  MOESAIC_INLINE explicit operator bool() const { return static_cast<bool>(first); }

  MOESAIC_INLINE Matrix operator[](int64_t expert) const {
    Matrix matrix = first;
    matrix.data = static_cast<char*>(first.data) + expert * stride * element_size(first.dtype);
    return matrix;
  }
};

// Weights as a product sees them: `outputs` x `inputs` for each expert. See moesaic/weights.h.
struct WeightStack {
  int64_t outputs = 0;
  int64_t inputs = 0;
  Format format = Format::kPlain;
  // Plain weights are transposed by their strides, so this is false for them. Otherwise it says that
  // the stored rows, which all the fields below describe, are the inputs.
  bool transposed = false;
  Stack data;
  Stack scales;
  Stack zeros;
  Matrix global_scales;
  int32_t parts = 1;
  int32_t block_rows = 1;
  int32_t block_columns = 1;
  int32_t row_offset = 0;
  int32_t column_offset = 0;
  // These follow from the above.
  int32_t rows_per_part = 0;
  int32_t blocks_per_part = 0;
  Divisor by_rows_per_part;
  Divisor by_block_rows;
  Divisor by_block_columns;
};

}  // namespace moesaic
