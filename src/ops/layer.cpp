// experts() and moe(), which differ only in where the routing comes from.
#include "moesaic/moe.h"
#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

// Connects the steps through the workspace. `layer` comes with its products, weights and output.
void connect(const Call& call, Layer& layer, const Matrix& x, const Matrix& ids, const ExpertIds& experts,
             bool weight_on_input) {
  Run& run = call.run;
  const Sort& sort = layer.sort = sort_in_workspace(call.check, run, ids, experts);
  const auto top_k = static_cast<int32_t>(ids.columns);
  if (weight_on_input) {
    layer.up.in = run.take(x.dtype, sort.rows, x.columns);
    layer.weigh_input = Spread{x, top_k, sort.row_map, sort.slots, false, layer.combine.weights, layer.up.in};
  } else {
    layer.up.in = x;
    layer.up.slots = sort.slots;
    layer.up.top_k = top_k;
  }
  layer.up.offsets = layer.down.offsets = sort.offsets;
  layer.up.likely_share = layer.down.likely_share = experts.local_share();
  layer.up.out = layer.down.in = run.take(x.dtype, sort.rows, layer.down.weights.inputs);
  layer.down.out = layer.combine.rows = run.take(x.dtype, sort.rows, x.columns);
  layer.combine.row_map = dense(sort.row_map, DType::kInt32, ids.rows, ids.columns);
  layer.combine.weight_rows = !weight_on_input;
  if (experts.identity_from < experts.total) layer.combine.identity = x;
}

Layer layer_of(const Projections& projections) { return {.up = projections.up, .down = projections.down}; }

void run_experts(const Call& call, const ExpertsArgs& args) {
  const Checker& check = call.check;
  const Matrix x = check.input("x", args.x, kFloats, {{"T"}, {"H"}});
  const Axis tokens{"T", x.rows};
  Layer layer = layer_of(check_experts(check, args.experts, x));
  const ExpertIds experts = check_id_options(check, args.experts.id_options, layer.up.experts);
  const Matrix ids = check.input("ids", args.ids, kIndices, {tokens, {"k"}});
  layer.combine.weights = check.input("weights", args.weights, kFloats, {tokens, {"k", ids.columns}});
  layer.combine.out = check.output("out", args.out, x.dtype, {tokens, {"H", x.columns}}, &args.x);
  if (args.preactivations) {
    const Shape shape = {{"T * k", ids.rows * ids.columns}, {"N", layer.up.weights.outputs}};
    layer.up.preactivations = check.dense_output("preactivations", args.preactivations, x.dtype, shape);
  }
  connect(call, layer, x, ids, experts, args.experts.weight_on_input);
  call.backend.layer(call.run, layer);
}

// The router must choose among exactly the experts that exist.
ExpertIds check_routed_ids(const Checker& check, IdOptions options, const Route& route, int32_t local) {
  const int64_t choices = route.logits.columns + route.shared;
  if (options.identity_from != -1) {
    if (route.shared > 0) check.fail("identity_from and shared both claim the last ids; expected only one of them.");
    if (options.num_experts == -1) {
      options.num_experts = choices;
      check.in_range("identity_from", options.identity_from, 0, local);
    }
  }
  const ExpertIds experts = check_id_options(check, options, local);
  if (experts.total != choices) {
    check.fail("logits and shared name ", route.logits.columns, " + ", route.shared, " experts, but ",
               options.num_experts == -1 ? "w1 holds " : "num_experts is ", experts.total, ".");
  }
  return experts;
}

void run_moe(const Call& call, const MoeArgs& args) {
  const Checker& check = call.check;
  const Matrix x = check.input("x", args.x, kFloats, {{"T"}, {"H"}});
  const Axis tokens{"T", x.rows};
  const Axis hidden{"H", x.columns};
  Layer layer = layer_of(check_experts(check, args.experts, x));

  if (static_cast<bool>(args.logits) == static_cast<bool>(args.router))
    check.fail("expected exactly one of logits and router.");
  if (args.router_bias && !args.router) check.fail("router_bias is given, but router is not.");
  Logits logits{x, check.optional("router", args.router, kFloats, {{"E"}, hidden})};
  logits.bias = check.optional("router_bias", args.router_bias, kFloats, {{"E", logits.router.rows}});
  logits.out = args.router ? call.run.take(DType::kFloat32, x.rows, logits.router.rows)
                           : check.input("logits", args.logits, kFloats, {tokens, {"E"}});

  Route& route = layer.route.emplace(check_routing(check, logits.out, args.routing));
  const ExpertIds experts = check_routed_ids(check, args.experts.id_options, route, layer.up.experts);
  const Matrix ids = call.run.take(DType::kInt32, x.rows, route.top_k + route.shared);
  layer.combine.weights = call.run.take(DType::kFloat32, ids.rows, ids.columns);
  route.ids = ids.row<int32_t>(0);
  route.weights = layer.combine.weights.row<float>(0);
  layer.combine.out = check.output("out", args.out, x.dtype, {tokens, hidden}, &args.x);
  connect(call, layer, x, ids, experts, args.experts.weight_on_input);

  if (args.router) call.backend.logits(call.run, logits);
  call.backend.layer(call.run, layer);
}

constexpr Operator<ExpertsArgs> kExperts{"experts", [](const ExpertsArgs& args) { return args.x.device; }, run_experts};
constexpr Operator<MoeArgs> kMoe{"moe", [](const MoeArgs& args) { return args.x.device; }, run_moe};

}  // namespace

Projections check_experts(const Checker& check, const Experts& experts, const Matrix& x) {
  check_activation(check, experts.activation);
  Gemm up;
  Gemm down;
  up.weights = check_weights(check, "w1", experts.w1, x.dtype);
  down.weights = check_weights(check, "w2", experts.w2, x.dtype);
  up.activated = true;
  up.activation = experts.activation;
  up.interleaved = experts.interleaved && up.gated();
  up.experts = down.experts = static_cast<int32_t>(experts.w1.data.shape[0]);

  const Axis count{"E", up.experts};
  const Axis hidden{"H", x.columns};
  const Axis outputs{up.gated() ? "2I" : "I", up.weights.outputs};
  check.expect_shape("w1", shape_of(experts.w1, up.weights), {count, {outputs.label}, hidden});
  if (up.gated() && outputs.size % 2 != 0) {
    check.fail("w1 has ", outputs.size, " rows for each expert, expected an even number for a gated activation.");
  }
  const Axis intermediate{"I", up.gated() ? outputs.size / 2 : outputs.size};
  check.expect_shape("w2", shape_of(experts.w2, down.weights), {count, hidden, intermediate});
  up.bias = check.optional("b1", experts.b1, kFloats, {count, outputs});
  down.bias = check.optional("b2", experts.b2, kFloats, {count, hidden});
  return {up, down};
}

size_t workspace_size(const ExpertsArgs& args, const Context& context) {
  return kExperts.workspace_size(args, context);
}
void experts(const ExpertsArgs& args, const Context& context) { kExperts(args, context); }

size_t workspace_size(const MoeArgs& args, const Context& context) { return kMoe.workspace_size(args, context); }
void moe(const MoeArgs& args, const Context& context) { kMoe(args, context); }

}  // namespace moesaic
