// The compiled variants of the persistent kernel.
#pragma once

#include "cuda/sm90/job.h"

namespace moesaic::cuda::sm90 {

// The tiles, in the order of the work that they hold.
enum class TileSize : uint8_t { kSmall, kMedium, kLarge };

// Where a size does not exist for these weights, the next larger one stands in. Each Element has a file of its own,
// so that they compile side by side.
template <class Element>
const Kernel& plain_kernel(TileSize size, bool transposed);
template <class Element>
const Kernel& quantised_kernel(TileSize size, Format format);

}  // namespace moesaic::cuda::sm90
