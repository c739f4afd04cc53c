#include "ops/checker.h"

#include <algorithm>
#include <format>
#include <ranges>
#include <span>
#include <utility>

namespace moesaic {
namespace {

constexpr std::array kDTypeNames = {"none",          "float32",     "bfloat16",       "float16", "float64",
                                    "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8",    "uint8",
                                    "int16",         "int32",       "int64"};

std::string listed(const std::array<int64_t, Tensor::kMaxRank>& values, int rank) {
  return std::format("{}", std::span(values).first(std::clamp(rank, 0, Tensor::kMaxRank)));
}

std::string listed(Shape shape) {
  const auto name = [](const Axis& axis) {
    return axis.size < 0 ? std::string(axis.label) : std::format("{}={}", axis.label, axis.size);
  };
  return std::format("{::}", shape | std::views::transform(name));
}

bool has_shape(const Tensor& tensor, Shape shape) {
  return tensor.rank == static_cast<int>(shape.size()) &&
         std::equal(shape.begin(), shape.end(), tensor.shape.begin(),
                    [](const Axis& axis, int64_t size) { return axis.size < 0 || axis.size == size; });
}

// The stride of an axis of length 1 means nothing, so it gets the value that fast paths look for.
Matrix last_two_axes(const Tensor& tensor) {
  const int last = tensor.rank - 1;
  Matrix matrix = dense(tensor.data, tensor.dtype, last > 0 ? tensor.shape[last - 1] : 1, tensor.shape[last]);
  if (matrix.columns > 1) matrix.column_stride = tensor.strides[last];
  if (matrix.rows > 1) matrix.row_stride = tensor.strides[last - 1];
  return matrix;
}

bool same_layout(const Tensor& a, const Tensor& b) {
  const Matrix first = last_two_axes(a);
  const Matrix second = last_two_axes(b);
  return first.row_stride == second.row_stride && first.column_stride == second.column_stride;
}

bool is_empty(const Matrix& matrix) { return matrix.rows == 0 || matrix.columns == 0; }

bool overlaps_itself(const Matrix& m) {
  if (is_empty(m)) return false;
  const bool by_rows = m.column_stride > 0 && (m.rows == 1 || m.row_stride > (m.columns - 1) * m.column_stride);
  const bool by_columns = m.row_stride > 0 && m.column_stride > (m.rows - 1) * m.row_stride;
  return !by_rows && !by_columns;
}

}  // namespace

const char* name_of(DType dtype) { return kDTypeNames.at(std::to_underlying(dtype)); }

std::string name_of(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : std::format("cuda:{}", device.index);
}

std::string DTypes::names() const {
  std::string text;
  for (const auto [i, name] : std::views::enumerate(kDTypeNames)) {
    if (has(static_cast<DType>(i))) text += std::format("{}{}", text.empty() ? "" : " or ", name);
  }
  return text;
}

void Checker::expect_shape(const char* name, const Tensor& tensor, Shape shape) const {
  if (has_shape(tensor, shape)) return;
  const bool swapped = tensor.rank >= 2 && tensor.rank <= Tensor::kMaxRank && has_shape(tensor.transposed(), shape);
  fail(name, " has shape ", listed(tensor.shape, tensor.rank), ", expected ", listed(shape), ".",
       swapped ? std::format(" The last two axes look swapped; pass {}.mT.", name) : "");
}

void Checker::admit(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  if (!tensor) fail(name, " is missing.");
  if (!dtypes.has(tensor.dtype)) fail(name, " has dtype ", name_of(tensor.dtype), ", expected ", dtypes.names(), ".");
  if (tensor.device != device_) {
    fail(name, " is on ", name_of(tensor.device), ", expected ", name_of(device_), " like the first argument.");
  }
  expect_shape(name, tensor, shape);

  bool empty = false;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t size = tensor.shape[axis];
    if (size < 0 || size > kMaxExtent) {
      fail(name, " has shape ", listed(tensor.shape, tensor.rank), ", expected sizes from 0 to ", kMaxExtent, ".");
    }
    empty = empty || size == 0;
    if (size <= 1) continue;
    if (tensor.strides[axis] < 0 || tensor.strides[axis] > (int64_t{1} << 56) / size) {
      fail(name, " has strides ", listed(tensor.strides, tensor.rank), ", which are negative or exceed any memory.");
    }
    last += (size - 1) * tensor.strides[axis];
  }
  if (empty || run_.dry()) return;  // a workspace may be sized before the tensors are allocated

  const int size = element_size(tensor.dtype);
  if (tensor.data == nullptr) fail(name, " has no memory.");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size != 0) fail(name, " is not aligned to its dtype.");
  const auto* begin = static_cast<const char*>(tensor.data);
  extents_.at(extent_count_++) = {name, &tensor, begin, begin + (last + 1) * size};
}

Matrix Checker::input(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  admit(name, tensor, dtypes, shape);
  return last_two_axes(tensor);
}

Stack Checker::stack(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  return {input(name, tensor, dtypes, shape), tensor.shape[0] > 1 ? tensor.strides[0] : 0};
}

Matrix Checker::output(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape,
                       const Tensor* in_place) const {
  const size_t earlier = extent_count_;
  const Matrix matrix = input(name, tensor, dtypes, shape);
  if (overlaps_itself(matrix)) {
    fail(name, " has strides ", listed(tensor.strides, tensor.rank), ", so its elements share memory.");
  }
  if (extent_count_ == earlier) return matrix;
  const Extent& mine = extents_[earlier];
  for (const Extent& other : std::span(extents_).first(earlier)) {
    if (other.end <= mine.begin || mine.end <= other.begin) continue;
    if (other.tensor == in_place && in_place->data == tensor.data && same_layout(*in_place, tensor)) continue;
    fail(name, " overlaps ", other.name, " in memory.");
  }
  return matrix;
}

Matrix Checker::dense_output(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  const Matrix matrix = output(name, tensor, dtypes, shape);
  if (!is_empty(matrix) && (matrix.column_stride != 1 || matrix.row_stride != matrix.columns)) {
    fail(name, " has strides ", listed(tensor.strides, tensor.rank), ", expected a contiguous tensor.");
  }
  return dense(matrix.data, matrix.dtype, matrix.rows, matrix.columns);
}

int32_t Checker::in_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) fail(name, " is ", value, ", expected ", low, " to ", high, ".");
  return static_cast<int32_t>(value);
}

}  // namespace moesaic
