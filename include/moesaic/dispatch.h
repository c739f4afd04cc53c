// The local work of expert parallelism. The caller supplies the exchange between ranks:
//
//   dispatch_layout, pack_rows -> all-to-all -> experts -> all-to-all -> unpermute, with the layout's row map
#pragma once

#include "moesaic/permute.h"

namespace moesaic {

// Gives each token one row of the send buffer for each rank that holds any of its experts. The first
// of a token's slots on a rank maps to that row, and the others to kNoRow.
//
// Rows are ordered by rank, then token. Without a capacity they follow each other, and `counts` says
// how many each rank has. With one, token t goes to the rows rank * capacity + t, and nothing is counted.
struct DispatchLayoutArgs {
  Tensor ids;        // [T, k], int32 or int64
  Tensor placement;  // int32 [E, 2]: each expert's rank, and its index there
  std::int64_t ranks = 1;
  std::int64_t capacity = 0;  // at least T, or 0 for none
  Tensor row_map;             // out: int32 [T, k], contiguous
  Tensor counts = {};         // out: int32 [ranks]
};

std::size_t workspace_size(const DispatchLayoutArgs& args, const Context& context = {});
void dispatch_layout(const DispatchLayoutArgs& args, const Context& context);

inline constexpr int kPackAlignment = 16;

// Writes all that a rank needs of a token into one row of bytes, so that one exchange moves it:
//
//   x[t] | scales[t] | int32 ids, local to the row's rank | fp32 weights | zeros
//
// Each part that is given starts at a multiple of kPackAlignment. A slot of another rank has the id -1
// and the weight 0. With a capacity, rows that hold no token are written as a zero token without experts;
// otherwise they are left alone.
struct PackRowsArgs {
  Tensor x;               // [T, H] of any dtype
  Tensor scales = {};     // optional [T, C] of any dtype
  Tensor ids = {};        // optional [T, k]
  Tensor weights = {};    // optional [T, k]; needs `ids`
  Tensor placement = {};  // needed with `ids`
  Tensor row_map;         // [T, k], int32 or int64
  std::int64_t capacity = 0;
  Tensor out;  // uint8 [rows, bytes], contiguous; its address and `bytes` are multiples of kPackAlignment
};

std::size_t workspace_size(const PackRowsArgs& args, const Context& context = {});
void pack_rows(const PackRowsArgs& args, const Context& context);

}  // namespace moesaic
