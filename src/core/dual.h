// Derivatives of the activations, found by running core/activation.h on dual numbers.
#pragma once

#include "core/activation.h"

namespace moesaic {

// A value, and its derivative with respect to one input.
template <class V>
struct Dual {
  V value;
  V slope;

  Dual() = default;
  MOESAIC_INLINE Dual(V value, V slope) : value(value), slope(slope) {}
  MOESAIC_INLINE explicit Dual(float constant) : value(constant), slope(0.F) {}

  friend MOESAIC_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend MOESAIC_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend MOESAIC_INLINE Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  friend MOESAIC_INLINE auto operator<(Dual a, Dual b) { return a.value < b.value; }
};

// A limit passes the derivative up to and including its bound.
template <class V>
struct Math<Dual<V>> {
  using M = Math<V>;

  template <class Condition>
  static MOESAIC_INLINE Dual<V> select(Condition condition, Dual<V> yes, Dual<V> no) {
    return {M::select(condition, yes.value, no.value), M::select(condition, yes.slope, no.slope)};
  }
  static MOESAIC_INLINE Dual<V> exp(Dual<V> v) {
    const V power = M::exp(v.value);
    return {power, power * v.slope};
  }
  static MOESAIC_INLINE Dual<V> reciprocal(Dual<V> v) {
    const V inverse = M::reciprocal(v.value);
    return {inverse, (V(0.F) - inverse) * inverse * v.slope};
  }
  static MOESAIC_INLINE Dual<V> at_most(Dual<V> v, float limit) {
    return {M::at_most(v.value, limit), M::select(V(limit) < v.value, V(0.F), v.slope)};
  }
  static MOESAIC_INLINE Dual<V> at_least(Dual<V> v, float limit) {
    return {M::at_least(v.value, limit), M::select(v.value < V(limit), V(0.F), v.slope)};
  }
};

// By the chain rule alone this would be infinity times zero, far below zero.
template <class V>
MOESAIC_INLINE Dual<V> sigmoid(Dual<V> v) {
  const V value = sigmoid(v.value);
  return {value, value * (V(1.F) - value) * v.slope};
}

// Writes the activation to `value`, and replaces `gate` and `up` by its derivatives with respect to
// them. `up` is touched only if the activation is gated.
template <class V, int kCount>
MOESAIC_INLINE void differentiate_activation(const Activation& a, V (&gate)[kCount], V (&up)[kCount],
                                             V (&value)[kCount]) {
  Dual<V> factor[kCount];
  for (int i = 0; i < kCount; ++i) factor[i] = {gate[i], V(1.F)};
  apply_to_gate(a, factor);
  for (int i = 0; i < kCount; ++i) {
    value[i] = factor[i].value;
    gate[i] = factor[i].slope;
  }
  if (!a.gated) return;

  for (int i = 0; i < kCount; ++i) factor[i] = {up[i], V(1.F)};
  apply_to_up(a, factor);
  for (int i = 0; i < kCount; ++i) {
    gate[i] = gate[i] * factor[i].value;
    up[i] = value[i] * factor[i].slope;
    value[i] = value[i] * factor[i].value;
  }
}

}  // namespace moesaic
