// The gradients of the operators. d_name is the gradient of `name`, and has its shape.
//
// An output that is left out is not computed. No sum uses atomics, so gradients repeat bit for bit.
// The backward of permute() is unpermute() without weights.
#pragma once

#include "moesaic/experts.h"
#include "moesaic/route.h"

namespace moesaic {

// The gradient of a weight has the dtype of the activations or fp32, and one of its last two axes has
// stride 1. That of a bias or of routing weights is fp32, bf16 or fp16.
struct ExpertsBackwardArgs {
  Tensor x;
  Experts experts;
  Tensor weights;
  Tensor ids;
  Tensor preactivations = {};  // as experts() wrote them; recomputed if left out
  Tensor d_out;

  bool accumulate = false;  // adds to d_w1, d_w2, d_b1 and d_b2, which must then be fp32
  Tensor d_x = {};
  Tensor d_weights = {};
  Tensor d_w1 = {};
  Tensor d_w2 = {};
  Tensor d_b1 = {};
  Tensor d_b2 = {};
};

std::size_t workspace_size(const ExpertsBackwardArgs& args, const Context& context = {});
void experts_backward(const ExpertsBackwardArgs& args, const Context& context);

// The choice of experts has no gradient.
struct RouteBackwardArgs {
  Tensor logits;
  RouteOptions options;
  Tensor ids;        // [T, top_k + shared], as route() wrote them
  Tensor d_weights;  // likewise
  Tensor d_logits;   // out
};

std::size_t workspace_size(const RouteBackwardArgs& args, const Context& context = {});
void route_backward(const RouteBackwardArgs& args, const Context& context);

// Rows past the last group are never read, and their d_a is zero.
struct GroupedGemmBackwardArgs {
  Tensor a;
  Weights b;
  Tensor counts = {};
  Tensor offs = {};
  Tensor d_out;

  bool accumulate = false;  // adds to d_b and d_bias, which must then be fp32
  Tensor d_a = {};
  Tensor d_b = {};
  Tensor d_bias = {};
};

std::size_t workspace_size(const GroupedGemmBackwardArgs& args, const Context& context = {});
void grouped_gemm_backward(const GroupedGemmBackwardArgs& args, const Context& context);

struct ActivateBackwardArgs {
  Tensor p;
  Activation activation = {};
  bool interleaved = false;
  Tensor d_out;
  Tensor d_p;  // out; may be p itself
};

std::size_t workspace_size(const ActivateBackwardArgs& args, const Context& context = {});
void activate_backward(const ActivateBackwardArgs& args, const Context& context);

// The gradient of the weights only. That of the rows is unpermute() of d_out, by the inverse map.
struct UnpermuteBackwardArgs {
  Tensor rows;
  Tensor row_map;
  Tensor identity = {};
  Tensor d_out;
  Tensor d_weights;  // out
};

std::size_t workspace_size(const UnpermuteBackwardArgs& args, const Context& context = {});
void unpermute_backward(const UnpermuteBackwardArgs& args, const Context& context);

}  // namespace moesaic
