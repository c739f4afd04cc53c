// The whole layer: route() followed by experts(), in fewer launches.
#pragma once

#include "moesaic/experts.h"
#include "moesaic/route.h"

namespace moesaic {

struct MoeArgs {
  Tensor x;  // [T, H]
  Experts experts;
  Tensor logits = {};       // [T, routed experts]
  Tensor router = {};       // or else [routed experts, H]: logits = router * x + router_bias, in fp32
  Tensor router_bias = {};  // optional [routed experts]
  RouteOptions routing;
  Tensor out;  // [T, H]; may be x itself
};

std::size_t workspace_size(const MoeArgs& args, const Context& context = {});
void moe(const MoeArgs& args, const Context& context);

}  // namespace moesaic
