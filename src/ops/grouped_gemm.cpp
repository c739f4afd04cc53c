#include "moesaic/grouped_gemm.h"

#include "ops/operator.h"

namespace moesaic {
namespace {

void run_grouped_gemm(const Call& call, const GroupedGemmArgs& args) {
  const Checker& check = call.check;
  Gemm gemm;
  gemm.in = check.input("a", args.a, kFloats, {{"M"}, {"K"}});
  Weights b = args.b;
  b.transposed = !b.transposed;
  gemm.weights = check_weights(check, "b", b, gemm.in.dtype);
  check.expect_shape("b", shape_of(b, gemm.weights).transposed(), {{"E"}, {"K", gemm.in.columns}, {"N"}});
  gemm.experts = static_cast<int32_t>(b.data.shape[0]);
  const Axis experts{"E", gemm.experts};
  const Axis outputs{"N", gemm.weights.outputs};
  gemm.bias = check.optional("bias", args.bias, kFloats, {experts, outputs});

  Delimit groups;
  groups.ends = static_cast<bool>(args.offs);
  if (groups.ends == static_cast<bool>(args.counts)) check.fail("expected exactly one of counts and offs.");
  groups.sizes =
      check.input(groups.ends ? "offs" : "counts", groups.ends ? args.offs : args.counts, kIndices, {experts});
  groups.out = gemm.out = check.output("out", args.out, gemm.in.dtype, {{"M", gemm.in.rows}, outputs});
  gemm.offsets = groups.offsets = call.run.take<int32_t>(gemm.experts + 1);

  call.backend.delimit(call.run, groups);
  call.backend.gemm(call.run, gemm);
}

constexpr Operator<GroupedGemmArgs> kGroupedGemm{
    "grouped_gemm", [](const GroupedGemmArgs& args) { return args.a.device; }, run_grouped_gemm};

}  // namespace

size_t workspace_size(const GroupedGemmArgs& args, const Context& context) {
  return kGroupedGemm.workspace_size(args, context);
}
void grouped_gemm(const GroupedGemmArgs& args, const Context& context) { kGroupedGemm(args, context); }

}  // namespace moesaic
