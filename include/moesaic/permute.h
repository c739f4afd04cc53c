// Moves rows from token order to expert order, and back.
#pragma once

#include "moesaic/context.h"

namespace moesaic {

// What an id means. -1 is no expert. Any other id outside [0, num_experts) is an error on CPU, and
// makes its token's output NaN on a GPU.
struct IdOptions {
  std::int64_t num_experts = -1;    // how many ids exist; -1 if all the experts are local
  std::int64_t first_expert = 0;    // the id of the first local expert; the others' slots are skipped
  std::int64_t identity_from = -1;  // ids from this one on return their input; -1 for none
};

// Values of a row map that are not rows.
inline constexpr std::int32_t kNoRow = -1;
inline constexpr std::int32_t kInvalidRow = -2;
inline constexpr std::int32_t kIdentityRow = -3;

// The rows that permute() writes. They hold any routing, so no count has to reach the host.
std::int64_t permuted_rows(std::int64_t slots, std::int64_t experts, std::int64_t pad_to);

// Rows are ordered by expert, then token, then slot. Rows that hold no token are zero.
struct PermuteArgs {
  Tensor x = {};             // [T, H] of any dtype; leave out to build the maps only
  Tensor ids;                // [T, k], int32 or int64
  std::int64_t experts = 0;  // E, the number of local experts
  IdOptions id_options = {};
  Tensor weights = {};      // optional [T, k]
  Tensor scales = {};       // optional [T, C] of any dtype, moved like x
  std::int64_t pad_to = 1;  // each expert starts at a multiple of this

  // Outputs, contiguous, with R = permuted_rows(T * k, E, pad_to).
  Tensor rows = {};         // [R, H]
  Tensor row_weights = {};  // [R], the dtype of `weights`
  Tensor row_scales = {};   // [R, C]
  Tensor row_map;           // int32 [T, k]
  Tensor counts;            // int32 [E]
  Tensor offsets;           // int32 [E + 1]
};

std::size_t workspace_size(const PermuteArgs& args, const Context& context = {});
void permute(const PermuteArgs& args, const Context& context);

// out[t] = sum over j of weights[t, j] * rows[row_map[t, j]], in fp32 and in the order of j.
struct UnpermuteArgs {
  Tensor rows;           // [R, H]
  Tensor row_map;        // [T, k], int32 or int64
  Tensor weights = {};   // optional [T, k]
  Tensor identity = {};  // optional [T, H], what kIdentityRow stands for
  Tensor out;            // [T, H]
};

std::size_t workspace_size(const UnpermuteArgs& args, const Context& context = {});
void unpermute(const UnpermuteArgs& args, const Context& context);

}  // namespace moesaic
