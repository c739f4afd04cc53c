// Checks of the options that several operators share.
#pragma once

#include "core/steps.h"
#include "moesaic/experts.h"
#include "ops/checker.h"

namespace moesaic {

// Leaves the outputs for the caller to fill in.
Route check_routing(const Checker& check, const Matrix& logits, const RouteOptions& options);

ExpertIds check_id_options(const Checker& check, const IdOptions& options, int64_t local_experts);

void check_activation(const Checker& check, const Activation& activation);

// A sort whose outputs are all in the workspace.
Sort sort_in_workspace(const Checker& check, Run& run, const Matrix& ids, const ExpertIds& experts);

// The two products of `experts` on `x`, without their rows.
struct Projections {
  Gemm up;
  Gemm down;
};
Projections check_experts(const Checker& check, const Experts& experts, const Matrix& x);

}  // namespace moesaic
