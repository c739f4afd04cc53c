// The router's product on its own, with the bits that moe() gets from `router`.
#pragma once

#include "moesaic/context.h"

namespace moesaic {

struct RouterLogitsArgs {
  Tensor x;                 // [T, H]
  Tensor router;            // [E, H]: fp32, bf16 or fp16, whatever x is
  Tensor router_bias = {};  // optional [E]
  Tensor out;               // fp32 [T, E], contiguous
};

std::size_t workspace_size(const RouterLogitsArgs& args, const Context& context = {});
void router_logits(const RouterLogitsArgs& args, const Context& context);

}  // namespace moesaic
