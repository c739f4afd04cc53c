// Describes matrices to the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "core/matrix.h"

namespace moesaic::cuda::sm90 {

// Whether `count` such matrices can have a map: none is empty, and all rows are contiguous and aligned.
bool can_map(const Stack& matrices, int64_t count);

// Coordinates are (column, row, matrix). A box is `box_rows` rows of `box_bytes` bytes, 64 or 128, and lands
// with the swizzle of that width. What lies outside a matrix reads as zero.
CUtensorMap make_map(const Stack& matrices, int64_t count, int box_rows, int box_bytes = 128);

// Likewise, but a box alternates between 8 rows of a matrix's first half and the same 8 of its second. Coordinates are
// (column, 0, 0, row / 8, matrix).
CUtensorMap make_pairing_map(const Stack& matrices, int64_t count, int box_rows, int box_bytes);

}  // namespace moesaic::cuda::sm90
