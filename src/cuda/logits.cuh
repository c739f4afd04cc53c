// What the kernels of the router's product agree on.
//
// There are few experts, so a small batch can fill the GPU only by splitting the depth, and a token's logits must not
// depend on that. The depth is therefore always cut into the same segments, whose sums are added in order.
#pragma once

#include <algorithm>

#include "core/steps.h"

namespace moesaic::cuda {

struct Segments {
  static constexpr int kMost = 8;
  static constexpr int kUnit = 128;  // a multiple of every tile's depth

  explicit Segments(int64_t depth)
      : length(static_cast<int>(round_up(ceil_div(std::max<int64_t>(depth, 1), kMost), kUnit))),
        count(static_cast<int>(ceil_div(depth, length))) {}

  int length;
  int count;
};

}  // namespace moesaic::cuda
