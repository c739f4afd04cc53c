// A way to multiply a batch of rows by blocks of weights. gemm.cpp drives whichever suits the batch.
#pragma once

#include "cpu/simd/reader.h"
#include "cpu/simd/row.h"
#include "cpu/simd/transpose.h"

namespace moesaic::cpu::MOESAIC_ISA {

// A batch of input rows as operands, zero-padded to whole chunks. Rows are interleaved in groups, a
// vector at a time, so that a kernel reads one stream.
struct Batch {
  Words* operands = nullptr;
  int64_t rows = 0;
  int64_t group = 0;
  int64_t vectors = 0;  // in a row

  [[nodiscard]] Words* at(int64_t row, int64_t vector) const {
    return operands + (row / group * vectors + vector) * group + row % group;
  }
};

// fp32 [rows, outputs], with room for whole tiles.
struct Sums {
  float* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] float* at(int64_t row, int64_t output) const { return data + row * stride + output; }
};

// sums += batch * block^T, or = for a block that starts at input 0.
struct BlockProduct {
  const StoredWeights& weights;
  const Batch& batch;
  Block block;
  Sums sums;
  Words* panels;
  Rectangle upcoming;  // to prefetch meanwhile
};

inline constexpr int kStagedRows = 4;  // at once, as many streams from memory

struct Method {
  // Writes `count` rows, at most kStagedRows, to the batch from row `first` on.
  void (*stage)(const Row* rows, int64_t first, int64_t count, const Batch& batch) = nullptr;
  void (*multiply)(const BlockProduct& product) = nullptr;
  int64_t group = 0;
  int64_t chunk = 0;  // inputs
  int64_t depth = 0;  // inputs in a word

  // Outputs are finished a strip at a time, and a strip is multiplied a block at a time.
  int64_t strip_outputs = 0;
  int64_t block_outputs = 0;
  int64_t block_inputs = 0;
  int64_t granule = 0;  // the fewest outputs that are worth a task
  int64_t panel_bytes = 0;
};

// Puts the inputs in the order in which an encoding with kPhases yields its weights.
template <class Arithmetic, int kPhases>
MOESAIC_INLINE void stage_chunk(const Row& in, int64_t first, Words* operands, int64_t group) {
  if (kPhases == 2 && Arithmetic::kDepth == 2 && in.is_dense(DType::kBFloat16)) {
    *operands = bit_cast<Words>(in.get_bits(first));
    return;
  }
  Floats phases[kPhases];
  MOESAIC_UNROLL
  for (int64_t i = 0; i < kPhases; ++i) phases[i] = in.get(first + i * kLanes);
  unzip(phases);
  MOESAIC_UNROLL
  for (int i = 0; i < kPhases / Arithmetic::kDepth; ++i) operands[i * group] = Arithmetic::operand(phases, i);
}

template <class Arithmetic, int kPhases>
void stage_rows(const Row* rows, int64_t first, int64_t count, const Batch& batch) {
  Words* operands[kStagedRows];
  for (int64_t i = 0; i < count; ++i) operands[i] = batch.at(first + i, 0);
  const int64_t group = batch.group;
  for (int64_t vector = 0, end = batch.vectors; vector < end; vector += kPhases / Arithmetic::kDepth) {
    for (int64_t i = 0; i < count; ++i)
      stage_chunk<Arithmetic, kPhases>(rows[i], vector * Arithmetic::kDepth * kLanes, operands[i] + vector * group,
                                       group);
  }
}

template <class Arithmetic, int kPhases>
Method staged_for(int64_t group, void (*multiply)(const BlockProduct&)) {
  return {stage_rows<Arithmetic, kPhases>, multiply, group, int64_t{kPhases} * kLanes, Arithmetic::kDepth};
}

// Calls visit(integral_constant<count>) for a count from 1 to kMost, or else for kMost.
template <int kMost, class Visitor>
MOESAIC_INLINE void with_count(int64_t count, const Visitor& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>());
}

// For few rows, and weights whose chunks run along the inputs.
Method dot_method(const WeightStack& weights, bool in_bf16);
// The most rows for which that beats panel_method(). A power of two.
int64_t most_dot_rows(const WeightStack& weights, bool in_bf16);

// For at most kMostAxpyRows rows, and transposed weights that have chunks and are not quantised.
Method axpy_method(const WeightStack& weights);
inline constexpr int64_t kMostAxpyRows = 8;

// For anything. `has_chunks` is that of StoredWeights.
Method panel_method(const WeightStack& weights, bool in_bf16, bool has_chunks, int64_t rows);

}  // namespace moesaic::cpu::MOESAIC_ISA
