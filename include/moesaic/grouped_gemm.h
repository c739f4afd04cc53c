// One matrix product for each run of rows.
#pragma once

#include "moesaic/context.h"
#include "moesaic/weights.h"

namespace moesaic {

// out[r] = a[r] * b[e] + bias[e] for the rows r of group e, rounded once. Rows past the last group
// are zero. Groups that are negative or overrun M are an error on CPU, and give NaN on a GPU.
struct GroupedGemmArgs {
  Tensor a;            // [M, K]
  Weights b;           // [E, K, N]
  Tensor counts = {};  // [E], int32 or int64: each group's rows
  Tensor offs = {};    // or else [E]: each group's end
  Tensor bias = {};    // optional [E, N]
  Tensor out;          // [M, N]
};

std::size_t workspace_size(const GroupedGemmArgs& args, const Context& context = {});
void grouped_gemm(const GroupedGemmArgs& args, const Context& context);

}  // namespace moesaic
