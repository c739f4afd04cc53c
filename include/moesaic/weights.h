// One matrix per expert, read as it lies in the checkpoint.
#pragma once

#include "moesaic/tensor.h"

namespace moesaic {

enum class Format : std::uint8_t {
  kPlain,  // the dtype of the activations
  kFp8,    // e4m3
  kInt8,   // two's complement
  kFp4,    // e2m1, two to a byte, low nibble first: MXFP4 and NVFP4
  kInt4,   // the value plus 8, two to a byte, low nibble first
};

// Quantised weights are stored as [E, N, K], and element (n, k) of an expert stands for
//
//   (code - zeros[i, j]) * scales[i, j] * global_scales[part]
//
// The N rows are `parts` equal runs (gate, then up), each with its own grid of blocks. With m the
// row's index in its part, i = part * (rows of `scales` / parts) + (m + row_offset) / block_rows and
// j = (k + column_offset) / block_columns. The offsets describe a shard that starts inside a block.
struct Weights {
  Tensor data;  // [E, N, K], or bytes [E, N, K / 2] for 4-bit formats
  Format format = Format::kPlain;
  Tensor scales = {};         // [E, row blocks, column blocks]: fp32, bf16, fp16, e4m3 or e8m0
  Tensor zeros = {};          // optional, int8, shaped as `scales`
  Tensor global_scales = {};  // optional, fp32 [E, parts]
  std::int64_t parts = 1;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  std::int64_t row_offset = 0;
  std::int64_t column_offset = 0;
  bool transposed = false;  // the matrices stand for their transposes, [E, K, N]
};

}  // namespace moesaic
