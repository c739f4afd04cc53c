// The activations, for every back end. V is a float or a vector of floats; see core/math.h.
#pragma once

#include "core/math.h"
#include "moesaic/activate.h"

namespace moesaic {

// The first factor, in place. Each run-time option is tested once for all kCount values, so a plain
// SwiGLU pays little for the others.
template <class V, int kCount>
MOESAIC_INLINE void apply_to_gate(const Activation& a, V (&gate)[kCount]) {
  using Function = Activation::Function;
  using M = Math<V>;
  if (a.gate_limit != Activation::kNoLimit) {
    MOESAIC_UNROLL for (V& g : gate) g = M::at_most(g, a.gate_limit);
  }
  if (a.function == Function::kSwish) {
    MOESAIC_UNROLL for (V& g : gate) g = g * sigmoid(V(a.alpha) * g);
  } else if (a.function == Function::kGeluTanh) {
    MOESAIC_UNROLL for (V& g : gate) g = g * sigmoid(g * (V(1.5957691216F) + V(0.0713548163F) * g * g));
  } else if (a.function == Function::kRelu2) {
    MOESAIC_UNROLL for (V& g : gate) g = M::at_least(g, 0.F) * M::at_least(g, 0.F);
  } else if (a.function == Function::kGelu) {
    MOESAIC_UNROLL for (V& g : gate) g = g * normal_cdf(g);
  } else {
    const V inverse(Math<float>::reciprocal(a.gate_beta));
    MOESAIC_UNROLL for (V& g : gate) g = V(a.gate_beta) * hyperbolic_tangent(g * inverse) * sigmoid(g);
  }
  if (a.post_limit != Activation::kNoLimit) {
    MOESAIC_UNROLL for (V& g : gate) g = M::at_most(g, a.post_limit);
  }
}

// The second factor, in place.
template <class V, int kCount>
MOESAIC_INLINE void apply_to_up(const Activation& a, V (&up)[kCount]) {
  using M = Math<V>;
  if (a.up_limit != Activation::kNoLimit) {
    MOESAIC_UNROLL for (V& u : up) u = M::at_least(M::at_most(u, a.up_limit), -a.up_limit);
  }
  if (a.up_beta != Activation::kNoLimit) {
    const V inverse(Math<float>::reciprocal(a.up_beta));
    MOESAIC_UNROLL for (V& u : up) u = V(a.up_beta) * hyperbolic_tangent(u * inverse);
  }
  MOESAIC_UNROLL for (V& u : up) u = u + V(a.up_offset);
}

// Activates `gate` in place; `up` is used only if the activation is gated.
template <class V, int kCount>
MOESAIC_INLINE void apply_activation(const Activation& a, V (&gate)[kCount], V (&up)[kCount]) {
  apply_to_gate(a, gate);
  if (!a.gated) return;
  apply_to_up(a, up);
  MOESAIC_UNROLL for (int i = 0; i < kCount; ++i) gate[i] = gate[i] * up[i];
}

}  // namespace moesaic
