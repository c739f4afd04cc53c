// The steps that make one pass over rows.
#include "cpu/simd/math.h"
#include "cpu/simd/row.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

// Sums a stretch of one token's columns, in a buffer that stays in the first cache.
constexpr int64_t kStretch = 2048;
constexpr int kRowsAtOnce = 4;  // as many streams from memory
constexpr int kVectors = 4;     // at once, to hide the latency of long formulas

[[gnu::flatten]] void combine_stretch(const Combine& step, int64_t token, int64_t first) {
  const int64_t size = smaller(kStretch, step.out.columns - first);
  const int64_t vectors = round_up(ceil_div(size, kLanes), kVectors);
  Floats sums[kStretch / kLanes];
  for (int64_t i = 0; i < vectors; ++i) sums[i] = Floats{};

  for (int64_t choice = 0; choice < step.row_map.columns;) {
    Row rows[kRowsAtOnce];
    float weights[kRowsAtOnce];
    int count = 0;
    for (; count < kRowsAtOnce && choice < step.row_map.columns; ++choice) {
      const int64_t row = step.row_map.int_at(token, choice);
      if (row == kNoRow) continue;
      const bool identity = row == kIdentityRow;
      weights[count] = step.weights && (identity || step.weight_rows) ? step.weights.at(token, choice) : 1.F;
      rows[count++] = (identity ? Row(step.identity, token) : Row(step.rows, row)).part(first, size);
    }
    for (int64_t i = 0; i < vectors; i += kVectors) {
      for (int j = 0; j < count; ++j) {
        Floats values[kVectors];
        rows[j].get(i * kLanes, values);
        MOESAIC_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i + v] += weights[j] * values[v];
      }
    }
  }
  convert(Row(reinterpret_cast<float*>(sums), size), Row(step.out, token).part(first, size));
}

}  // namespace

[[gnu::flatten]] void activate_row(const Activation& activation, bool interleaved, const Row& gates, const Row& ups,
                                   const Row& out) {
  using Wide = Reals<kVectors>;
  for (int64_t first = 0; first < out.size(); first += kVectors * kLanes) {
    Wide gate[1];
    Wide up[1];
    if (activation.gated && interleaved) {
      Floats pairs[2 * kVectors];
      gates.get(2 * first, pairs);
      gate[0] = Wide::each([&](int64_t i) { return shuffle<even_lanes>(pairs[2 * i], pairs[2 * i + 1]); });
      up[0] = Wide::each([&](int64_t i) { return shuffle<odd_lanes>(pairs[2 * i], pairs[2 * i + 1]); });
    } else {
      gates.get(first, gate[0].vectors);
      ups.get(first, up[0].vectors);
    }
    apply_activation(activation, gate, up);
    out.set(first, gate[0].vectors);
  }
}

void activate(const Activate& step) {
  parallel_for(step.out.rows, step.in.columns, [&](int64_t row) {
    const Row in(step.in, row);
    const Row last_columns = in.part(in.size() - step.out.columns, step.out.columns);
    activate_row(step.activation, step.interleaved, in, last_columns, Row(step.out, row));
  });
}

void weigh(const Spread& step) {
  parallel_for(step.in.rows, step.top_k * step.in.columns, [&](int64_t token) {
    const Row in(step.in, token);
    for (int32_t choice = 0; choice < step.top_k; ++choice) {
      const int32_t row = step.row_map[token * step.top_k + choice];
      if (row < 0) continue;
      const float factor = step.factors.at(token, choice);
      const Row out(step.out, row);
      for (int64_t column = 0; column < out.size(); column += kLanes) out.set(column, factor * in.get(column));
    }
  });
}

void combine(const Combine& step) {
  const int64_t stretches = ceil_div(step.out.columns, kStretch);
  const int64_t elements = smaller(kStretch, step.out.columns) * (step.row_map.columns + 1);
  parallel_for(step.out.rows * stretches, elements,
               [&](int64_t i) { combine_stretch(step, i / stretches, i % stretches * kStretch); });
}

}  // namespace moesaic::cpu::MOESAIC_ISA
