#include "moesaic/router_logits.h"

#include "ops/operator.h"

namespace moesaic {
namespace {

void run_router_logits(const Call& call, const RouterLogitsArgs& args) {
  const Checker& check = call.check;
  Logits logits;
  logits.x = check.input("x", args.x, kFloats, {{"T"}, {"H"}});
  logits.router = check.input("router", args.router, kFloats, {{"E"}, {"H", logits.x.columns}});
  const Axis experts{"E", logits.router.rows};
  logits.bias = check.optional("router_bias", args.router_bias, kFloats, {experts});
  logits.out = check.dense_output("out", args.out, DType::kFloat32, {{"T", logits.x.rows}, experts});
  call.backend.logits(call.run, logits);
}

constexpr Operator<RouterLogitsArgs> kRouterLogits{
    "router_logits", [](const RouterLogitsArgs& args) { return args.x.device; }, run_router_logits};

}  // namespace

size_t workspace_size(const RouterLogitsArgs& args, const Context& context) {
  return kRouterLogits.workspace_size(args, context);
}
void router_logits(const RouterLogitsArgs& args, const Context& context) { kRouterLogits(args, context); }

}  // namespace moesaic
