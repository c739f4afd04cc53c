// A run of fp32, bf16 or fp16 numbers, read and written as vectors of floats.
#pragma once

#include "core/matrix.h"
#include "cpu/simd/vector.h"
#include "moesaic/activate.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Lanes past the end read as zero and are not written. A call that is not inlined takes a Row by reference:
// copying one to the stack waits for every earlier store, and so for its cache miss.
class Row {
 public:
  Row() : Row(nullptr, 0) {}
  Row(void* data, DType dtype, int64_t size, int64_t stride = 1)
      : data_(static_cast<char*>(data)), size_(size), stride_(stride), dtype_(dtype) {}
  Row(float* data, int64_t size) : Row(data, DType::kFloat32, size) {}
  Row(const Matrix& matrix, int64_t row)
      : Row(static_cast<char*>(matrix.data) + row * matrix.row_stride * element_size(matrix.dtype), matrix.dtype,
            matrix.columns, matrix.column_stride) {}

  [[nodiscard]] int64_t size() const { return size_; }

  [[nodiscard]] Row part(int64_t first, int64_t size) const {
    return {data_ + first * stride_ * element_size(dtype_), dtype_, size, stride_};
  }

  [[nodiscard]] MOESAIC_INLINE Floats get(int64_t column) const {
    if (!has_vector_at(column)) [[unlikely]]
      return get_lanes(*this, column);
    if (dtype_ == DType::kFloat32) return load<Floats>(data_ + 4 * column);
    const auto halves = load<HalfWords>(data_ + 2 * column);
    return dtype_ == DType::kBFloat16 ? widen_bf16(halves) : widen_fp16(halves);
  }

  MOESAIC_INLINE void set(int64_t column, Floats values) const {
    if (!has_vector_at(column)) [[unlikely]] {
      set_lanes(*this, column, values);
    } else if (dtype_ == DType::kFloat32) {
      store(data_ + 4 * column, values);
    } else {
      store(data_ + 2 * column, dtype_ == DType::kBFloat16 ? narrow_bf16(values) : narrow_fp16(values));
    }
  }

  // The same for several vectors in a row, with one look at the bounds and the dtype.
  template <int kCount>
  MOESAIC_INLINE void get(int64_t column, Floats (&values)[kCount]) const {
    with_vectors<kCount>(column, [&](const Row& row, int64_t first) {
      MOESAIC_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = row.get(first + int64_t{i} * kLanes);
    });
  }
  template <int kCount>
  MOESAIC_INLINE void set(int64_t column, const Floats (&values)[kCount]) const {
    with_vectors<kCount>(column, [&](const Row& row, int64_t first) {
      MOESAIC_UNROLL
      for (int i = 0; i < kCount; ++i) row.set(first + int64_t{i} * kLanes, values[i]);
    });
  }

  // Whether the numbers are contiguous and of this type, for loops that are too hot to ask for each vector.
  [[nodiscard]] bool is_dense(DType dtype) const { return stride_ == 1 && dtype_ == dtype; }
  template <class Element>
  [[nodiscard]] Element* data() const {
    return reinterpret_cast<Element*>(data_);
  }

  // The bits of 2 * kLanes numbers of a dense 16-bit row.
  [[nodiscard]] MOESAIC_INLINE Shorts get_bits(int64_t column) const {
    const char* address = data_ + 2 * column;
    return column + 2 * kLanes <= size_ ? load<Shorts>(address) : load_first<Shorts>(address, 2 * (size_ - column));
  }

 private:
  [[nodiscard]] bool has_vector_at(int64_t column) const { return stride_ == 1 && column + kLanes <= size_; }

  // Calls visit(row, column), if it can with a row whose size, stride and dtype are constants to the compiler.
  template <int kCount, class Visitor>
  MOESAIC_INLINE void with_vectors(int64_t column, const Visitor& visit) const {
    constexpr int64_t kSize = int64_t{kCount} * kLanes;
    if (!has_vector_at(column + kSize - kLanes)) [[unlikely]]
      return visit(*this, column);
    if (dtype_ == DType::kFloat32) return visit(Row(data_ + 4 * column, DType::kFloat32, kSize), 0);
    if (dtype_ == DType::kBFloat16) return visit(Row(data_ + 2 * column, DType::kBFloat16, kSize), 0);
    visit(Row(data_ + 2 * column, DType::kFloat16, kSize), 0);
  }

  // These take a copy, so that the caller's row can stay in registers.
  [[gnu::noinline]] static Floats get_lanes(Row row, int64_t column) {
    Floats values = {};
    for (int64_t lane = 0; lane < smaller(kLanes, row.size_ - column); ++lane) {
      values[lane] = load_float(row.data_, row.dtype_, (column + lane) * row.stride_);
    }
    return values;
  }
  [[gnu::noinline]] static void set_lanes(Row row, int64_t column, Floats values) {
    for (int64_t lane = 0; lane < smaller(kLanes, row.size_ - column); ++lane) {
      store_float(row.data_, row.dtype_, (column + lane) * row.stride_, values[lane]);
    }
  }

  char* data_;
  int64_t size_;
  int64_t stride_;
  DType dtype_;
};

// Fills `out` from `in`, with zeros if that is shorter.
MOESAIC_INLINE void convert(Row in, Row out) {
  int64_t column = 0;
  if (in.is_dense(DType::kFloat32) && out.is_dense(DType::kBFloat16)) {
    for (const int64_t size = smaller(in.size(), out.size()); column + kLanes <= size; column += kLanes)
      store(out.data<uint16_t>() + column, narrow_bf16(load<Floats>(in.data<float>() + column)));
  }
  for (; column < out.size(); column += kLanes) out.set(column, in.get(column));
}

// Only a gated activation reads `ups`. If `interleaved`, they alternate with the gates in `gates`.
void activate_row(const Activation& activation, bool interleaved, const Row& gates, const Row& ups, const Row& out);

}  // namespace moesaic::cpu::MOESAIC_ISA
