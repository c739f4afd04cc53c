#include <cmath>

#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

void check_groups(const Checker& check, const RouteOptions& options, Route& route) {
  const int64_t experts = route.logits.columns;
  const int32_t groups = check.in_range("groups", options.groups, 1, std::max<int64_t>(experts, 1));
  if (experts % groups != 0) check.fail("groups is ", groups, ", expected a divisor of E=", experts, ".");
  const int32_t kept = check.in_range("top_groups", options.top_groups == 0 ? groups : options.top_groups, 1, groups);
  const int32_t group_top = check.in_range("group_top", options.group_top, 0, 2);
  if (kept == groups || route.given_ids) return;

  const int64_t size = experts / groups;
  if (route.top_k > kept * size) {
    check.fail("top_k is ", route.top_k, ", but top_groups=", kept, " keeps only ", kept * size, " experts.");
  }
  route.groups = groups;
  route.top_groups = kept;
  route.group_top = size > 1 && (group_top == 2 || (group_top == 0 && route.bias)) ? 2 : 1;
}

void run_route(const Call& call, const RouteArgs& args) {
  const Checker& check = call.check;
  const Matrix logits = check.input("logits", args.logits, kFloats, {{"T"}, {"E"}});
  Route route = check_routing(check, logits, args.options);
  const Shape shape = {{"T", logits.rows}, {"top_k + shared", route.top_k + route.shared}};
  route.weights = check.dense_output("weights", args.weights, DType::kFloat32, shape).row<float>(0);
  route.ids = check.dense_output("ids", args.ids, DType::kInt32, shape).row<int32_t>(0);
  call.backend.route(call.run, route);
}

constexpr Operator<RouteArgs> kRoute{"route", [](const RouteArgs& args) { return args.logits.device; }, run_route};

}  // namespace

Route check_routing(const Checker& check, const Matrix& logits, const RouteOptions& options) {
  const Axis tokens{"T", logits.rows};
  const Axis experts{"E", logits.columns};
  Route route;
  route.logits = logits;
  route.top_k = check.in_range("top_k", options.top_k, 1, options.ids ? kMaxExtent : experts.size);
  route.shared = check.in_range("shared", options.shared, 0, kMaxExtent - std::max(experts.size, options.top_k));
  route.bias = check.optional("bias", options.bias, kFloats, {experts});
  route.expert_scale = check.optional("expert_scale", options.expert_scale, kFloats, {experts});
  route.given_ids = check.optional("ids", options.ids, kIndices, {tokens, {"top_k", route.top_k}});
  if (options.shared_weights) {
    if (route.shared == 0) check.fail("shared_weights is given, but shared is 0.");
    const bool one_column = options.shared_weights.shape[1] == 1;
    const Axis columns{"shared", one_column ? 1 : route.shared};
    route.shared_weights = check.input("shared_weights", options.shared_weights, kFloats, {tokens, columns});
    route.shared_weights.columns = route.shared;
    if (one_column) route.shared_weights.column_stride = 0;
  }
  check_groups(check, options, route);

  if (!(options.eps >= 0)) check.fail("eps is ", options.eps, ", expected 0 or more.");
  if (!(options.jitter >= 0)) check.fail("jitter is ", options.jitter, ", expected 0 or more.");
  if (!std::isfinite(options.scale)) check.fail("scale is ", options.scale, ", expected a finite number.");
  if (options.score == Score::kSparsemixer && (route.bias || route.groups > 1 || route.given_ids)) {
    check.fail("score is sparsemixer, which takes no bias, groups or ids.");
  }
  route.score = options.score;
  route.renormalize = options.renormalize;
  route.eps = options.eps;
  route.scale = options.scale;
  route.jitter = options.jitter;
  return route;
}

size_t workspace_size(const RouteArgs& args, const Context& context) { return kRoute.workspace_size(args, context); }
void route(const RouteArgs& args, const Context& context) { kRoute(args, context); }

}  // namespace moesaic
