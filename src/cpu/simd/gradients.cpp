// The backward steps that make one pass over rows.
#include "core/dual.h"
#include "core/routing_backward.h"
#include "cpu/simd/math.h"
#include "cpu/simd/row.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

// The Team of core/routing_backward.h.
struct OneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static float sum(float value) { return value; }
  static float max(float value) { return value; }
  static void sync() {}
  static float dot(const Matrix& a, int64_t i, const Matrix& b, int64_t j) {
    const Row left(a, i);
    const Row right(b, j);
    Floats sums = {};
    for (int64_t column = 0; column < left.size(); column += kLanes) sums += left.get(column) * right.get(column);
    return fold(sums, kSum)[0];
  }
};

float factor_of(const Matrix& factors, const int32_t* slots, int64_t row) {
  return factors ? factors.at(slots[row] / factors.columns, slots[row] % factors.columns) : 1.F;
}

// A row of pre-activations or of their gradients, as a vector of gates and a vector of ups at a time.
class GatesAndUps {
 public:
  GatesAndUps(const ActivateBackward& step, const Matrix& matrix, int64_t row)
      : all_(matrix, row), size_(step.d_activated.columns), gated_(step.activation.gated), mixed_(step.interleaved) {}

  MOESAIC_INLINE void get(int64_t column, Real& gate, Real& up) const {
    if (mixed_) {
      const Floats low = all_.get(2 * column);
      const Floats high = all_.get(2 * column + kLanes);
      gate = Real(shuffle<even_lanes>(low, high));
      up = Real(shuffle<odd_lanes>(low, high));
    } else {
      gate = Real(all_.part(0, size_).get(column));
      up = gated_ ? Real(all_.part(size_, size_).get(column)) : gate;
    }
  }

  MOESAIC_INLINE void set(int64_t column, Floats gate, Floats up) const {
    if (mixed_) {
      all_.set(2 * column, shuffle<zipped_lanes<kLanes, 0>>(gate, up));
      all_.set(2 * column + kLanes, shuffle<zipped_lanes<kLanes, 1>>(gate, up));
    } else {
      all_.part(0, size_).set(column, gate);
      if (gated_) all_.part(size_, size_).set(column, up);
    }
  }

 private:
  Row all_;
  int64_t size_;
  bool gated_;
  bool mixed_;
};

[[gnu::flatten]] void activate_row_backward(const ActivateBackward& step, int64_t row) {
  const float factor = factor_of(step.factors, step.slots, row);
  const Row d_activated(step.d_activated, row);
  const Row weighted(step.weighted, row);
  const GatesAndUps inputs(step, step.preactivations, row);
  const GatesAndUps gradients(step, step.d_preactivations, row);
  Floats dots = {};
  for (int64_t column = 0; column < d_activated.size(); column += kLanes) {
    Real gate[1];
    Real up[1];
    Real value[1];
    inputs.get(column, gate[0], up[0]);
    differentiate_activation(step.activation, gate, up, value);
    const Floats incoming = d_activated.get(column);
    dots += incoming * value[0][0];
    if (step.weighted) weighted.set(column, factor * value[0][0]);
    if (step.d_preactivations) gradients.set(column, factor * incoming * gate[0][0], factor * incoming * up[0][0]);
  }
  if (step.dots != nullptr) step.dots[row] = fold(dots, kSum)[0];
}

}  // namespace

void activate_backward(const ActivateBackward& step) {
  parallel_for(step.d_activated.rows, 2 * step.preactivations.columns, [&](int64_t row) {
    if (step.slots == nullptr || step.slots[row] >= 0) activate_row_backward(step, row);
  });
}

void bias_gradient(const BiasGradient& step) {
  constexpr int64_t kStretch = 512;
  const int64_t stretches = ceil_div(step.out.columns, kStretch);
  const int64_t rows_each = 1 + step.offsets[step.experts] / larger(step.experts, 1);
  parallel_for(step.experts * stretches, rows_each * smaller(kStretch, step.out.columns), [&](int64_t task) {
    const int64_t expert = task / stretches;
    const int64_t first = task % stretches * kStretch;
    const Row out = Row(step.out, expert).part(first, smaller(kStretch, step.out.columns - first));
    const int64_t vectors = ceil_div(out.size(), kLanes);
    Floats sums[kStretch / kLanes] = {};
    for (int64_t row = step.offsets[expert]; row < step.offsets[expert + 1]; ++row) {
      const float factor = factor_of(step.factors, step.in.slots, row);
      const Row in = Row(step.in.matrix, step.in.source(row)).part(first, out.size());
      for (int64_t i = 0; i < vectors; ++i) sums[i] += factor * in.get(i * kLanes);
    }
    for (int64_t i = 0; i < vectors; ++i)
      out.set(i * kLanes, step.accumulate ? out.get(i * kLanes) + sums[i] : sums[i]);
  });
}

void slot_dots(const SlotDots& step) {
  parallel_for(step.out.rows, step.out.columns * step.tokens.columns, [&](int64_t token) {
    for (int64_t choice = 0; choice < step.out.columns; ++choice) {
      step.out.set(token, choice, slot_dot(OneThread(), step, token, choice));
    }
  });
}

void route_backward(const RouteBackward& step) {
  parallel_for(step.d_logits.rows, step.d_logits.columns * step.route.top_k,
               [&](int64_t token) { route_backward_token(OneThread(), step, token); });
}

}  // namespace moesaic::cpu::MOESAIC_ISA
