#include "moesaic/grouped_gemm.h"

#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

void run_grouped_gemm(const Call& call, const GroupedGemmArgs& args) {
  const Checker& check = call.check;
  Gemm gemm = check_grouped_product(check, args.a, args.b);
  const Axis outputs{"N", gemm.weights.outputs};
  gemm.bias = check.optional("bias", args.bias, kFloats, {{"E", gemm.experts}, outputs});
  Delimit groups = check_group_sizes(check, call.run, args.counts, args.offs, gemm.experts);
  groups.out = gemm.out = check.output("out", args.out, gemm.in.dtype, {{"M", gemm.in.rows}, outputs});
  gemm.offsets = groups.offsets;

  call.backend.delimit(call.run, groups);
  call.backend.gemm(call.run, gemm);
}

constexpr Operator<GroupedGemmArgs> kGroupedGemm{
    "grouped_gemm", [](const GroupedGemmArgs& args) { return args.a.device; }, run_grouped_gemm};

}  // namespace

Gemm check_grouped_product(const Checker& check, const Tensor& a, Weights b) {
  Gemm gemm;
  gemm.in = check.input("a", a, kFloats, {{"M"}, {"K"}});
  b.transposed = !b.transposed;
  gemm.weights = check_weights(check, "b", b, gemm.in.dtype);
  check.expect_shape("b", shape_of(b, gemm.weights).transposed(), {{"E"}, {"K", gemm.in.columns}, {"N"}});
  gemm.experts = static_cast<int32_t>(b.data.shape[0]);
  return gemm;
}

Delimit check_group_sizes(const Checker& check, Run& run, const Tensor& counts, const Tensor& offs, int32_t experts) {
  Delimit groups;
  groups.ends = static_cast<bool>(offs);
  if (groups.ends == static_cast<bool>(counts)) check.fail("expected exactly one of counts and offs.");
  groups.sizes = check.input(groups.ends ? "offs" : "counts", groups.ends ? offs : counts, kIndices, {{"E", experts}});
  groups.offsets = run.take<int32_t>(experts + 1);
  return groups;
}

size_t workspace_size(const GroupedGemmArgs& args, const Context& context) {
  return kGroupedGemm.workspace_size(args, context);
}
void grouped_gemm(const GroupedGemmArgs& args, const Context& context) { kGroupedGemm(args, context); }

}  // namespace moesaic
