// The weighted sum of a token's rows, for the combine kernel and for kernels that fuse it.
#pragma once

#include "core/steps.h"
#include "cuda/element.cuh"

namespace moesaic::cuda {

// Whether combine_vector() can do this step.
MOESAIC_INLINE bool has_vectors(const Combine& step) {
  return step.rows.has_vectors_of(kVectorBytes) && step.out.has_vectors_of(kVectorBytes) &&
         (!step.identity || step.identity.has_vectors_of(kVectorBytes));
}

// kCount of a token's slots: where each one's element `column` lies, and what multiplies it. A slot with nothing to
// read has a null source, and the factor 0, or NaN if its map entry is invalid.
template <class Element, int kCount>
struct CombineTerms {
  const Element* sources[kCount];
  float factors[kCount];

  __device__ __forceinline__ CombineTerms(const Combine& step, int64_t token, int first_choice, int64_t column) {
    const Matrix& map = step.row_map;
    const int count = static_cast<int>(map.columns) - first_choice;
    int32_t rows[kCount];
    const FloatBatch<kCount> weights(step.weights, token, first_choice, step.weights ? count : 0);
    if (map.dtype == DType::kInt32) {
      read_rows<int32_t>(map, token, first_choice, count, rows);
    } else {
      read_rows<int64_t>(map, token, first_choice, count, rows);
    }
    weights.get(factors);
    const Element* first_row = step.rows.row<Element>(0) + column * step.rows.column_stride;
    const Element* identity =
        step.identity ? step.identity.row<Element>(token) + column * step.identity.column_stride : nullptr;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_row = rows[i] >= 0 && rows[i] < step.rows.rows;
      sources[i] = is_row ? first_row + rows[i] * step.rows.row_stride : rows[i] == kIdentityRow ? identity : nullptr;
      if (!step.weights || (is_row && !step.weight_rows)) factors[i] = 1;
      if (sources[i] == nullptr) factors[i] = rows[i] == kNoRow ? 0.F : quiet_nan();
    }
  }

 private:
  template <class Index>
  static __device__ __forceinline__ void read_rows(const Matrix& map, int64_t token, int first, int count,
                                                   int32_t (&rows)[kCount]) {
    const Index* entry = map.row<Index>(token) + first * map.column_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, entry += map.column_stride) {
      const Index row = i < count ? *entry : kNoRow;
      rows[i] = row == static_cast<int32_t>(row) ? static_cast<int32_t>(row) : kInvalidRow;
    }
  }
};

struct NoWait {
  __device__ __forceinline__ void operator()(const auto& /*terms*/) const {}
};

// One thread writes the 16 bytes of out[token] that start at element `column`, given has_vectors(step), and
// kVectors - 1 more at intervals of `spacing` as far as the row goes. Rows are read through L2, kInFlight at a time, so
// other blocks of this kernel may have written them. The row map and the weights may lie in shared memory. Neither
// count changes the bits. `await_rows` is called with the addresses worked out, before they are read.
template <class Element, int kInFlight = 8, int kVectors = 1, class Wait = NoWait>
__device__ __forceinline__ void combine_vector(const Combine& step, int64_t token, int64_t column, int spacing = 0,
                                               Wait await_rows = {}) {
  const auto exists = [&](int v) { return v == 0 || column + v * spacing < step.out.columns; };
  float sums[kVectors][kVectorSize<Element>] = {};
#pragma unroll 1
  for (int choice = 0; choice < step.row_map.columns; choice += kInFlight) {
    const CombineTerms<Element, kInFlight> terms(step, token, choice, column);
    uint4 vectors[kInFlight][kVectors] = {};
    await_rows(terms);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (terms.sources[i] == nullptr || !exists(v)) continue;
        vectors[i][v] = __ldcg(reinterpret_cast<const uint4*>(terms.sources[i] + v * spacing));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        float values[kVectorSize<Element>];
        unpack<Element>(vectors[i][v], values);
#pragma unroll
        for (int j = 0; j < kVectorSize<Element>; ++j) sums[v][j] = fmaf(terms.factors[i], values[j], sums[v][j]);
      }
    }
  }
  Element* out = step.out.row<Element>(token) + column;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (exists(v)) *reinterpret_cast<uint4*>(out + v * spacing) = pack<Element>(sums[v]);
  }
}

}  // namespace moesaic::cuda
