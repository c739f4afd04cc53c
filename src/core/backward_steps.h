// The steps that the backward pass adds to core/steps.h, whose conventions hold here too. Input
// gradients are a Gemm with transposed weights. No sum's order may vary from run to run.
// The shared arithmetic that the comments name is in core/dual.h and core/routing_backward.h.
#pragma once

#include "core/steps.h"

namespace moesaic {

// An operand with one row for each row of a Sort, or with one for each token.
struct RowSource {
  Matrix matrix;
  const int32_t* slots = nullptr;  // row r is matrix[slots[r] / top_k], or matrix[r] without slots
  int32_t top_k = 1;

  [[nodiscard]] MOESAIC_INLINE int64_t source(int64_t row) const { return slots != nullptr ? slots[row] / top_k : row; }
};

// out[e][m, n] = sum of left[r, m] * right[r, n] over offsets[e] <= r < offsets[e + 1], in fp32, and
// exactly 0 for an empty expert. Other rows may hold NaN, and their slots are -1.
struct WeightGradient {
  int32_t experts = 0;
  const int32_t* offsets = nullptr;
  int64_t rows = 0;         // at least offsets[experts]
  RowSource left;           // M columns
  RowSource right;          // N columns of the same dtype; at most one of the two has slots
  bool accumulate = false;  // adds to `out`, which is then fp32
  Stack out;                // [E, M, N] in the operands' dtype or fp32, with a column stride of 1
};

// out[e] = sum of factor(r) * in[r] over the same rows, in fp32.
struct BiasGradient {
  int32_t experts = 0;
  const int32_t* offsets = nullptr;
  RowSource in;
  Matrix factors;  // optional [T, k], found through in.slots
  bool accumulate = false;
  Matrix out;  // [E, columns]; fp32, bf16 or fp16
};

// For each row, with a = activation(preactivations) and w its slot's factor, or 1 without factors:
//
//   d_preactivations = activation'(preactivations)^T * (w * d_activated)
//   weighted = w * a
//   dots = <d_activated, a>, in fp32
//
// Each output is optional. `weighted` may be `d_activated` itself, and `d_preactivations` may be
// `preactivations` itself. The four share one dtype. differentiate_activation() does the arithmetic.
struct ActivateBackward {
  Matrix preactivations;  // [rows, 2I], or [rows, I] ungated
  Matrix d_activated;     // [rows, I]
  Activation activation;
  bool interleaved = false;
  const int32_t* slots = nullptr;  // optional; rows whose slot is -1 are left alone
  Matrix factors;                  // optional [T, k], found through slots
  Matrix d_preactivations;
  Matrix weighted;
  float* dots = nullptr;  // [rows]
};

// The gradient of routing weights. With r = row_map[t, j], out[t, j] is, in fp32:
//
//   for a row          addends[r] + <tokens[t], rows[r]> + <tokens[t], biases[ids[t, j] - first_expert]>,
//                      leaving out each term whose operand is missing
//   for kIdentityRow   <tokens[t], identity[t]>
//   for kNoRow         0
//
// Anything else is NaN, as are a row past `row_count` and kIdentityRow without `identity`. slot_dot()
// does the arithmetic.
struct SlotDots {
  Matrix tokens;   // [T, C]
  Matrix row_map;  // [T, k]
  int64_t row_count = 0;
  const float* addends = nullptr;  // [row_count]
  Matrix rows;                     // [row_count, C], the dtype of `tokens`
  Matrix biases;                   // [E, C]; fp32, bf16 or fp16
  Matrix ids;                      // [T, k]
  int32_t first_expert = 0;
  Matrix identity;  // [T, C], the dtype of `tokens`
  Matrix out;       // [T, k]; fp32, bf16 or fp16
};

// The gradient of a Route's logits. route_backward_token() does all the work for one token.
struct RouteBackward {
  Route route;              // `given_ids` holds the ids that were chosen; `weights` and `ids` are null
  Matrix d_weights;         // [T, top_k]
  float* scores = nullptr;  // scratch [T, top_k]
  Matrix d_logits;          // [T, E]; fp32, bf16 or fp16
};

}  // namespace moesaic
