// Chooses each token's experts and their weights.
#pragma once

#include "moesaic/context.h"

namespace moesaic {

enum class Score : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus, kSparsemixer };

// weight = scale * expert_scale[id] * score[id] / (sum of the chosen scores + eps), all in fp32.
// Ties go to the lower id. NaN ranks below everything, and stays out of a softmax's sum.
struct RouteOptions {
  std::int64_t top_k = 0;
  Score score = Score::kSoftmax;
  bool renormalize = true;  // false leaves out the division
  float eps = 0;
  float scale = 1;
  Tensor expert_scale = {};  // [E]
  Tensor bias = {};          // [E], added to the scores for the choice only

  // The experts form `groups` equal runs, and the choice is made in the best `top_groups` (0: all).
  // A run ranks by the sum of its `group_top` best values, 1 or 2 (0: 2 with a bias, else 1).
  std::int64_t groups = 1;
  std::int64_t top_groups = 0;
  std::int64_t group_top = 0;

  Tensor ids = {};       // [T, top_k], to skip the choice and compute the weights only
  float jitter = 0.01F;  // sparsemixer's threshold

  // Appends the ids E .. E + shared - 1 to every token, weighted 1 or by `shared_weights`.
  std::int64_t shared = 0;
  Tensor shared_weights = {};  // [T, shared] or [T, 1]
};

struct RouteArgs {
  Tensor logits;  // [T, E]
  RouteOptions options;
  Tensor weights;  // out: fp32 [T, top_k + shared], contiguous
  Tensor ids;      // out: int32, likewise, best first
};

std::size_t workspace_size(const RouteArgs& args, const Context& context = {});
void route(const RouteArgs& args, const Context& context);

}  // namespace moesaic
