// The experts of a layer, for a routing that the caller has made.
#pragma once

#include "moesaic/activate.h"
#include "moesaic/permute.h"
#include "moesaic/weights.h"

namespace moesaic {

// Expert e computes f(x) = w2[e] * activation(w1[e] * x + b1[e]) + b2[e].
struct Experts {
  Weights w1;      // [E, 2I, H], or [E, I, H] ungated
  Weights w2;      // [E, H, I]
  Tensor b1 = {};  // optional [E, 2I] or [E, I]
  Tensor b2 = {};  // optional [E, H]
  Activation activation = {};
  bool interleaved = false;      // gate and up rows alternate in w1 and b1
  bool weight_on_input = false;  // f(weight * x) in place of weight * f(x)
  IdOptions id_options = {};
};

// out[t] = sum over j of weights[t, j] * f_ids[t, j](x[t]), in fp32 and in the order of j.
struct ExpertsArgs {
  Tensor x;  // [T, H]: fp32, bf16 or fp16
  Experts experts;
  Tensor weights;  // [T, k]
  Tensor ids;      // [T, k], int32 or int64
  Tensor out;      // [T, H]; may be x itself
  // Optional output for training: w1 * x + b1 in the row order of permute(), [T * k, rows of w1].
  Tensor preactivations = {};
};

std::size_t workspace_size(const ExpertsArgs& args, const Context& context = {});
void experts(const ExpertsArgs& args, const Context& context);

}  // namespace moesaic
