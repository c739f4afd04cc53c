// What the backward passes of experts() and grouped_gemm() share.
#pragma once

#include "ops/operator.h"

namespace moesaic {

// The optional gradients of one product's weights [E, left columns, right columns] and bias.
class ParameterGradients {
 public:
  ParameterGradients(const Checker& check, bool accumulate) : check_(check) {
    weights_.accumulate = bias_.accumulate = accumulate;
  }

  void check_weights(const char* name, const Tensor& tensor, DType activations, Shape shape) {
    if (!tensor) return;
    const DTypes dtypes = weights_.accumulate ? DTypes(DType::kFloat32) : DTypes{activations, DType::kFloat32};
    Matrix matrix = check_.output(name, tensor, dtypes, shape);
    swapped_ = matrix.column_stride != 1;
    if (swapped_) {
      std::swap(matrix.rows, matrix.columns);
      std::swap(matrix.row_stride, matrix.column_stride);
    }
    if (matrix.columns <= 1 || matrix.rows == 0) matrix.column_stride = 1;
    if (matrix.column_stride != 1) check_.fail(name, " has no stride of 1 in its last two axes, expected one.");
    const bool several = tensor.shape[0] > 1 && matrix.rows > 0 && matrix.columns > 0;
    if (several && tensor.strides[0] <= matrix.index(matrix.rows - 1, matrix.columns - 1)) {
      check_.fail(name, " has a first stride of ", tensor.strides[0], ", expected one expert after another.");
    }
    weights_.out = {matrix, several ? tensor.strides[0] : 0};
  }
  void check_bias(const char* name, const Tensor& tensor, Shape shape) {
    if (tensor) bias_.out = check_.output(name, tensor, bias_.accumulate ? DTypes(DType::kFloat32) : kFloats, shape);
  }

  [[nodiscard]] bool wants_weights() const { return static_cast<bool>(weights_.out); }
  [[nodiscard]] bool wants_any() const { return weights_.out || bias_.out; }

  // `factors` scale the rows of `d_out` for the bias; for the weights they must be in `in` already.
  void compute(const Call& call, const Gemm& forward, const RowSource& d_out, const RowSource& in,
               const Matrix& factors = {}) {
    weights_.experts = bias_.experts = forward.experts;
    weights_.offsets = bias_.offsets = forward.offsets;
    weights_.rows = (d_out.slots != nullptr ? in : d_out).matrix.rows;
    weights_.left = swapped_ ? in : d_out;
    weights_.right = swapped_ ? d_out : in;
    bias_.in = d_out;
    bias_.factors = factors;
    if (weights_.out) call.backend.weight_gradient(call.run, weights_);
    if (bias_.out) call.backend.bias_gradient(call.run, bias_);
  }

 private:
  const Checker& check_;
  WeightGradient weights_;
  BiasGradient bias_;
  bool swapped_ = false;
};

}  // namespace moesaic
