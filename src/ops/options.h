// Checks of the options that several operators share.
#pragma once

#include "core/steps.h"
#include "moesaic/experts.h"
#include "ops/checker.h"

namespace moesaic {

// Leaves the outputs for the caller to fill in.
Route check_routing(const Checker& check, const Matrix& logits, const RouteOptions& options);

// `ids` is [T, k], or a row map.
inline int32_t count_slots(const Checker& check, const Matrix& ids) {
  return check.in_range("the number of ids, T * k,", ids.rows * ids.columns, 0);
}

ExpertIds check_id_options(const Checker& check, const IdOptions& options, int64_t local_experts);

void check_activation(const Checker& check, const Activation& activation);

// `out` has its sizes only.
Activate check_activate(const Checker& check, const Tensor& p, const Activation& activation, bool interleaved);

// a * b[e], without its groups, bias and output.
Gemm check_grouped_product(const Checker& check, const Tensor& a, Weights b);

// Leaves `out` for the caller to fill in.
Delimit check_group_sizes(const Checker& check, Run& run, const Tensor& counts, const Tensor& offs, int32_t experts);

// A sort whose outputs are all in the workspace.
Sort sort_in_workspace(const Checker& check, Run& run, const Matrix& ids, const ExpertIds& experts);

// The two products of `experts` on `x`, without their rows.
struct Projections {
  Gemm up;
  Gemm down;
};
Projections check_experts(const Checker& check, const Experts& experts, const Matrix& x);

}  // namespace moesaic
