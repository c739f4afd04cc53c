// The steps that operators are made of, and that each back end implements.
//
// Arguments are checked before they get here. Matrices may be empty and may have any strides; bare
// pointers are contiguous. A slot is one (token, choice) pair, numbered token * k + choice.
#pragma once

#include <algorithm>
#include <optional>

#include "core/matrix.h"
#include "moesaic/activate.h"
#include "moesaic/permute.h"
#include "moesaic/route.h"

namespace moesaic {

// logits = x * router^T + bias. The router is fp32, bf16 or fp16, whatever x is.
struct Logits {
  Matrix x;       // [T, H]
  Matrix router;  // [E, H]
  Matrix bias;    // optional [1, E]
  Matrix out;     // fp32 [T, E], dense
};

// See RouteOptions, whose defaults are resolved here. A given id of -1 gets weight 0. Any other one
// out of range is an error on CPU; on a GPU it becomes kInvalidId, with weight NaN.
struct Route {
  static constexpr int32_t kInvalidId = -2;

  Matrix logits;  // [T, E]
  Matrix bias;    // optional [1, E]
  Matrix expert_scale;
  Matrix given_ids;       // optional [T, top_k]
  Matrix shared_weights;  // optional [T, shared]
  int32_t top_k = 0;
  int32_t shared = 0;
  int32_t groups = 1;  // 1 also when every group is kept
  int32_t top_groups = 1;
  int32_t group_top = 1;  // at most the size of a group
  Score score = Score::kSoftmax;
  bool renormalize = true;
  float eps = 0;
  float scale = 1;
  float jitter = 0;
  float* weights = nullptr;  // out [T, top_k + shared]
  int32_t* ids = nullptr;
};

struct ExpertIds {
  int32_t first = 0;
  int32_t local = 0;
  int32_t identity_from = 0;  // `total` if there are none
  int32_t total = 0;

  [[nodiscard]] float local_share() const {
    return total > 0 ? static_cast<float>(local) / static_cast<float>(total) : 1;
  }

  // The index of a local expert, or else what the row map holds for this id.
  [[nodiscard]] MOESAIC_INLINE int32_t classify(int64_t id) const {
    if (id < -1 || id >= total) return kInvalidRow;
    if (id >= identity_from) return kIdentityRow;
    return id >= first && id < first + local ? static_cast<int32_t>(id - first) : kNoRow;
  }
};

// Gives each slot of a local expert a row, ordered by expert and then by slot. On CPU an invalid id
// is an error.
struct Sort {
  Matrix ids;  // [T, k]
  ExpertIds experts;
  int32_t pad_to = 1;
  int32_t rows = 0;            // permuted_rows()
  int32_t* row_map = nullptr;  // out [T * k]
  int32_t* slots = nullptr;    // out [rows]: each row's slot, or -1
  int32_t* offsets = nullptr;  // out [local + 1]
  int32_t* counts = nullptr;   // optional out [local]
};

// Copies in[t] to each row of token t, and zeros to the rows that have no slot. With `factors` the
// dtype is fp32, bf16 or fp16, and each copy is multiplied by its slot's factor.
struct Spread {
  Matrix in;  // [T, C], any dtype
  int32_t top_k = 0;
  const int32_t* row_map = nullptr;
  const int32_t* slots = nullptr;
  bool per_slot = false;  // `in` is [T, k] and `out` is [rows, 1]: a row gets its own slot's element
  Matrix factors;         // optional [T, k]
  Matrix out;             // [rows, C], dense
};

// See UnpermuteArgs. A map entry that stands for nothing is an error on CPU, and NaN on a GPU.
struct Combine {
  Matrix rows;
  Matrix row_map;
  Matrix weights;           // optional
  Matrix identity;          // optional
  bool weight_rows = true;  // false applies `weights` to identity slots only
  Matrix out;               // the dtype of `rows`; may be `identity` itself
};

struct Activate {
  Matrix in;
  Activation activation;
  bool interleaved = false;
  Matrix out;
};

// Turns the caller's counts or ends into offsets, and zeroes the rows of `out` past the last group.
// Groups that do not fit `out` are an error on CPU; a GPU makes them all empty and `out` NaN.
struct Delimit {
  Matrix sizes;  // [1, E]
  bool ends = false;
  int32_t* offsets = nullptr;  // out [E + 1]
  Matrix out;
};

// out[r] = activation(weights[e] * in[source(r)] + bias[e]) for offsets[e] <= r < offsets[e + 1].
// Other rows are left alone. Sums are fp32; `in`, `out`, `preactivations` and plain weights share
// one dtype.
struct Gemm {
  int32_t experts = 0;
  const int32_t* offsets = nullptr;
  Matrix in;
  const int32_t* slots = nullptr;  // source(r) is slots[r] / top_k, or r without slots
  int32_t top_k = 1;
  WeightStack weights;
  Matrix bias;  // optional [E, outputs]; fp32, bf16 or fp16
  bool activated = false;
  bool interleaved = false;
  Activation activation;
  Matrix preactivations;   // optional [rows, outputs], dense, in the weights' own order of outputs
  Matrix out;              // [rows, outputs], or half as wide after a gated activation
  float likely_share = 1;  // of the rows that belong to an expert. It steers speed alone.

  [[nodiscard]] MOESAIC_INLINE bool gated() const { return activated && activation.gated; }
  // Whether the first half of the outputs are gates.
  [[nodiscard]] MOESAIC_INLINE bool has_halves() const { return gated() && !interleaved; }
  // What there would be if the routing were even, but at least 1: rows that belong to an expert, and experts with one.
  [[nodiscard]] int64_t likely_rows() const { return std::max<int64_t>(out.rows * double{likely_share}, 1); }
  [[nodiscard]] int64_t likely_experts() const { return std::clamp<int64_t>(experts, 1, likely_rows()); }
};

// The steps of a whole layer, in order. What passes between them lies in the workspace, so a back end
// that fuses them need write only `up.preactivations` and `combine.out`.
struct Layer {
  std::optional<Route> route;
  Sort sort;
  std::optional<Spread> weigh_input;
  Gemm up;
  Gemm down;
  Combine combine;
};

}  // namespace moesaic
