#include <algorithm>
#include <string>
#include <utility>

#include "core/formats.h"
#include "ops/checker.h"

namespace moesaic {
namespace {

constexpr DTypes kScales = {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E8M0};

DTypes containers_of(const Checker& check, const char* name, Format format) {
  switch (format) {
    case Format::kFp8: return DType::kFloat8E4M3;
    case Format::kInt8: return DType::kInt8;
    case Format::kFp4:
    case Format::kInt4: return {DType::kUInt8, DType::kInt8};
    default: check.fail(name, ".format is ", static_cast<int>(format), ", which is not a Format.");
  }
}

WeightStack check_plain(const Checker& check, const char* name, const Weights& weights, DType activations) {
  if (weights.scales || weights.zeros || weights.global_scales) {
    check.fail(name, " has scales or zeros, but its format is plain.");
  }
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

WeightStack check_quantized(const Checker& check, const char* name, const Weights& weights) {
  const auto field = [name](const char* member) { return std::string(name) + member; };
  // This runs on every call, so the name is put together only for an error.
  const auto in_range = [&](const char* member, int64_t value, int64_t low, int64_t high) {
    return check.in_range(value < low || value > high ? field(member).c_str() : name, value, low, high);
  };

  WeightStack stack;
  stack.format = weights.format;
  stack.transposed = weights.transposed;
  stack.data = check.stack(name, weights.data, containers_of(check, name, weights.format), {{"E"}, {"N"}, {"K"}});
  const int64_t rows = stack.data.first.rows;
  const int64_t columns = in_range("'s K", stack.data.first.columns * codes_per_byte(weights.format), 0, kMaxExtent);
  stack.outputs = weights.transposed ? columns : rows;
  stack.inputs = weights.transposed ? rows : columns;

  stack.parts = in_range(".parts", weights.parts, 1, kMaxExtent);
  if (rows % stack.parts != 0) check.fail(name, ".parts is ", stack.parts, ", expected a divisor of N=", rows, ".");
  stack.block_rows = in_range(".block_rows", weights.block_rows, 1, kMaxExtent);
  stack.block_columns = in_range(".block_columns", weights.block_columns, 1, kMaxExtent);
  stack.row_offset =
      in_range(".row_offset", weights.row_offset, 0, std::min(weights.block_rows - 1, kMaxExtent - rows));
  stack.column_offset =
      in_range(".column_offset", weights.column_offset, 0, std::min(weights.block_columns - 1, kMaxExtent - columns));
  stack.rows_per_part = static_cast<int32_t>(rows / stack.parts);
  stack.blocks_per_part = static_cast<int32_t>(ceil_div(rows / stack.parts + stack.row_offset, stack.block_rows));
  stack.by_rows_per_part = Divisor(std::max(stack.rows_per_part, 1));
  stack.by_block_rows = Divisor(stack.block_rows);
  stack.by_block_columns = Divisor(stack.block_columns);

  // The grid must fit exactly, which catches a wrong block size or number of parts wherever a shape can.
  const Axis experts{"E", weights.data.shape[0]};
  const Axis row_blocks{"row blocks", int64_t{stack.parts} * stack.blocks_per_part};
  const Axis column_blocks{"column blocks", ceil_div(columns + stack.column_offset, stack.block_columns)};
  stack.scales = check.stack(field(".scales").c_str(), weights.scales, kScales, {experts, row_blocks, column_blocks});
  if (weights.zeros) {
    if (weights.format != Format::kInt8 && weights.format != Format::kInt4) {
      check.fail(name, ".zeros is given, but only integer formats have zero points.");
    }
    stack.zeros =
        check.stack(field(".zeros").c_str(), weights.zeros, DType::kInt8, {experts, row_blocks, column_blocks});
  }
  if (weights.global_scales) {
    stack.global_scales = check.input(field(".global_scales").c_str(), weights.global_scales, DType::kFloat32,
                                      {experts, {"parts", stack.parts}});
  }
  return stack;
}

}  // namespace

WeightStack check_weights(const Checker& check, const char* name, const Weights& weights, DType activations) {
  return weights.format == Format::kPlain ? check_plain(check, name, weights, activations)
                                          : check_quantized(check, name, weights);
}

}  // namespace moesaic
