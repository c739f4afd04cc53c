// The backward operators that take a step or two. That of experts() has a file of its own.
#include "moesaic/backward.h"

#include "ops/operator.h"
#include "ops/options.h"
#include "ops/parameter_gradients.h"

namespace moesaic {
namespace {

void run_route_backward(const Call& call, const RouteBackwardArgs& args) {
  const Checker& check = call.check;
  const Matrix logits = check.input("logits", args.logits, kFloats, {{"T"}, {"E"}});
  RouteBackward step{check_routing(check, logits, args.options)};
  const Axis tokens{"T", logits.rows};
  const Shape choices = {tokens, {"top_k + shared", step.route.top_k + step.route.shared}};
  step.route.given_ids = check.input("ids", args.ids, kIndices, choices);
  step.d_weights = check.input("d_weights", args.d_weights, kFloats, choices);
  step.route.given_ids.columns = step.d_weights.columns = step.route.top_k;
  step.d_logits = check.output("d_logits", args.d_logits, kFloats, {tokens, {"E", logits.columns}});
  step.scores = call.run.take<float>(logits.rows * step.route.top_k);
  call.backend.route_backward(call.run, step);
}

void run_grouped_gemm_backward(const Call& call, const GroupedGemmBackwardArgs& args) {
  const Checker& check = call.check;
  Gemm forward = check_grouped_product(check, args.a, args.b);
  const Axis rows{"M", forward.in.rows};
  const Axis experts{"E", forward.experts};
  const Axis inputs{"K", forward.weights.inputs};
  const Axis outputs{"N", forward.weights.outputs};
  Delimit groups = check_group_sizes(check, call.run, args.counts, args.offs, forward.experts);
  Gemm reverse{.experts = forward.experts, .offsets = groups.offsets};
  reverse.in = check.input("d_out", args.d_out, forward.in.dtype, {rows, outputs});
  reverse.weights = check_weights(check, "b", args.b, forward.in.dtype);
  forward.offsets = groups.offsets;

  groups.out = dense(nullptr, forward.in.dtype, rows.size, 0);
  if (args.d_a) groups.out = reverse.out = check.output("d_a", args.d_a, forward.in.dtype, {rows, inputs});
  ParameterGradients parameters(check, args.accumulate);
  if (args.d_b) check.expect_shape("d_b", args.d_b, {experts, inputs, outputs});
  const Tensor d_b = args.d_b ? args.d_b.transposed() : Tensor{};
  parameters.check_weights("d_b", d_b, forward.in.dtype, {experts, outputs, inputs});
  parameters.check_bias("d_bias", args.d_bias, {experts, outputs});

  call.backend.delimit(call.run, groups);
  if (args.d_a) call.backend.gemm(call.run, reverse);
  parameters.compute(call, forward, {reverse.in}, {forward.in});
}

void run_activate_backward(const Call& call, const ActivateBackwardArgs& args) {
  const Checker& check = call.check;
  const Activate forward = check_activate(check, args.p, args.activation, args.interleaved);
  const Matrix& p = forward.in;
  ActivateBackward step{.preactivations = p, .activation = args.activation, .interleaved = forward.interleaved};
  step.d_activated = check.input("d_out", args.d_out, p.dtype, {{"M", p.rows}, {"I", forward.out.columns}});
  step.d_preactivations = check.output("d_p", args.d_p, p.dtype, {{"M", p.rows}, {"N", p.columns}}, &args.p);
  call.backend.activate_backward(call.run, step);
}

void run_unpermute_backward(const Call& call, const UnpermuteBackwardArgs& args) {
  const Checker& check = call.check;
  SlotDots step;
  step.rows = check.input("rows", args.rows, kFloats, {{"R"}, {"H"}});
  step.row_count = step.rows.rows;
  step.row_map = check.input("row_map", args.row_map, kIndices, {{"T"}, {"k"}});
  count_slots(check, step.row_map);
  const Axis tokens{"T", step.row_map.rows};
  const Shape shape = {tokens, {"H", step.rows.columns}};
  step.identity = check.optional("identity", args.identity, step.rows.dtype, shape);
  step.tokens = check.input("d_out", args.d_out, step.rows.dtype, shape);
  step.out = check.output("d_weights", args.d_weights, kFloats, {tokens, {"k", step.row_map.columns}});
  call.backend.slot_dots(call.run, step);
}

constexpr Operator<RouteBackwardArgs> kRoute{
    "route_backward", [](const RouteBackwardArgs& args) { return args.logits.device; }, run_route_backward};
constexpr Operator<GroupedGemmBackwardArgs> kGroupedGemm{
    "grouped_gemm_backward", [](const GroupedGemmBackwardArgs& args) { return args.a.device; },
    run_grouped_gemm_backward};
constexpr Operator<ActivateBackwardArgs> kActivate{
    "activate_backward", [](const ActivateBackwardArgs& args) { return args.p.device; }, run_activate_backward};
constexpr Operator<UnpermuteBackwardArgs> kUnpermute{
    "unpermute_backward", [](const UnpermuteBackwardArgs& args) { return args.rows.device; }, run_unpermute_backward};

}  // namespace

size_t workspace_size(const RouteBackwardArgs& args, const Context& context) {
  return kRoute.workspace_size(args, context);
}
void route_backward(const RouteBackwardArgs& args, const Context& context) { kRoute(args, context); }

size_t workspace_size(const GroupedGemmBackwardArgs& args, const Context& context) {
  return kGroupedGemm.workspace_size(args, context);
}
void grouped_gemm_backward(const GroupedGemmBackwardArgs& args, const Context& context) { kGroupedGemm(args, context); }

size_t workspace_size(const ActivateBackwardArgs& args, const Context& context) {
  return kActivate.workspace_size(args, context);
}
void activate_backward(const ActivateBackwardArgs& args, const Context& context) { kActivate(args, context); }

size_t workspace_size(const UnpermuteBackwardArgs& args, const Context& context) {
  return kUnpermute.workspace_size(args, context);
}
void unpermute_backward(const UnpermuteBackwardArgs& args, const Context& context) { kUnpermute(args, context); }

}  // namespace moesaic
