// Checks a caller's tensors and turns them into the views that kernels take.
#pragma once

#include <array>
#include <initializer_list>
#include <limits>
#include <string>

#include "core/run.h"

namespace moesaic {

// No axis, and no count of routed rows, may be longer. Offsets into memory are 64-bit.
inline constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() - (1 << 16);

const char* name_of(DType dtype);
std::string name_of(Device device);

// A set of dtypes.
class DTypes {
 public:
  constexpr DTypes(DType dtype) : bits_(1U << static_cast<int>(dtype)) {}
  constexpr DTypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) bits_ |= DTypes(dtype).bits_;
  }
  static constexpr DTypes any() {
    DTypes all = DType::kNone;
    all.bits_ = ~all.bits_;
    return all;
  }

  [[nodiscard]] constexpr bool has(DType dtype) const { return (bits_ & DTypes(dtype).bits_) != 0; }
  [[nodiscard]] std::string names() const;

 private:
  uint32_t bits_ = 0;
};

inline constexpr DTypes kFloats = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
inline constexpr DTypes kIndices = {DType::kInt32, DType::kInt64};

// An axis as errors name it, with the size that it must have, if any.
struct Axis {
  const char* label;
  int64_t size = -1;
};
using Shape = std::initializer_list<Axis>;

// Every tensor must be on the device of the operator's first one. Check inputs before outputs: an
// output is refused if it overlaps anything checked so far.
class Checker {
 public:
  Checker(Run& run, Device device) : run_(run), device_(device) {}

  // A tensor of one axis becomes a matrix of one row.
  Matrix input(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const;
  Matrix optional(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
    return tensor ? input(name, tensor, dtypes, shape) : Matrix{};
  }
  Stack stack(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const;

  // `in_place` names an input that this output may be, element for element.
  Matrix output(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape,
                const Tensor* in_place = nullptr) const;
  Matrix dense_output(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const;

  int32_t in_range(const char* name, int64_t value, int64_t low, int64_t high = kMaxExtent) const;
  void expect_shape(const char* name, const Tensor& tensor, Shape shape) const;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    run_.fail(parts...);
  }

 private:
  struct Extent {
    std::string name;
    const Tensor* tensor;
    const char* begin;
    const char* end;
  };

  void admit(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape) const;

  Run& run_;
  Device device_;
  mutable std::array<Extent, 48> extents_;
  mutable size_t extent_count_ = 0;
};

// Weights of shape [experts, outputs, inputs], whose sizes the caller still has to check.
WeightStack check_weights(const Checker& check, const char* name, const Weights& weights, DType activations);

// The shape that checked weights stand for, as a tensor without memory.
inline Tensor shape_of(const Weights& weights, const WeightStack& stack) {
  return view(nullptr, weights.data.dtype, {weights.data.shape[0], stack.outputs, stack.inputs});
}

}  // namespace moesaic
