#include "moesaic/tensor.h"

#include <algorithm>
#include <stdexcept>

namespace moesaic {

Tensor Tensor::transposed() const {
  if (rank < 2) throw std::invalid_argument("moesaic.Tensor: transposed() needs at least 2 axes.");
  Tensor result = *this;
  std::swap(result.shape[rank - 2], result.shape[rank - 1]);
  std::swap(result.strides[rank - 2], result.strides[rank - 1]);
  return result;
}

Tensor view(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > Tensor::kMaxRank) throw std::invalid_argument("moesaic.view: shape has more than 4 axes.");
  Tensor tensor{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  std::uint64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= tensor.shape[axis];
  }
  return tensor;
}

}  // namespace moesaic
