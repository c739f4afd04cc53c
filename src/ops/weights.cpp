#include "ops/checker.h"

namespace moesaic {

WeightStack check_weights(const Checker& check, const char* name, const Weights& weights, DType activations) {
  if (weights.format != Format::kPlain) check.fail(name, " is quantised, expected plain weights.");
  WeightStack stack;
  stack.data = check.stack(name, weights.data, activations, {{"E"}, {"N"}, {"K"}});
  Matrix& matrix = stack.data.first;
  if (weights.transposed) {
    std::swap(matrix.rows, matrix.columns);
    std::swap(matrix.row_stride, matrix.column_stride);
  }
  stack.outputs = matrix.rows;
  stack.inputs = matrix.columns;
  return stack;
}

}  // namespace moesaic
