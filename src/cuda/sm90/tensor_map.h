// Describes matrices to the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "core/matrix.h"

namespace moesaic::cuda::sm90 {

// Whether `count` such matrices can have a map: none is empty, and all rows are contiguous and aligned.
bool can_map(const Stack& matrices, int64_t count);

// Coordinates are (column, row, matrix). A box is `box_rows` rows of 128 bytes, and lands with the 128-byte swizzle.
// What lies outside a matrix reads as zero.
CUtensorMap make_map(const Stack& matrices, int64_t count, int box_rows);

}  // namespace moesaic::cuda::sm90
