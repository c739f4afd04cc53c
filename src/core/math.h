// Elementary functions, written once for a float and for a vector of floats.
#pragma once

#include <cmath>

#include "core/scalar.h"

namespace moesaic {

// What a number type V supplies besides + - * < and a constructor from float. `at_most` and
// `at_least` keep a NaN in `v`.
template <class V>
struct Math;

template <>
struct Math<float> {
  static MOESAIC_INLINE float select(bool condition, float yes, float no) { return condition ? yes : no; }
#ifdef __CUDA_ARCH__
  static MOESAIC_INLINE float exp(float v) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(v) : "f"(v * 1.442695041F));
    return v;
  }
  static MOESAIC_INLINE float reciprocal(float v) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
    return v;
  }
  static MOESAIC_INLINE float at_most(float v, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
    return v;
  }
  static MOESAIC_INLINE float at_least(float v, float limit) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
    return v;
  }
#else
  static MOESAIC_INLINE float exp(float v) { return expf(v); }
  static MOESAIC_INLINE float reciprocal(float v) { return 1 / v; }
  static MOESAIC_INLINE float at_most(float v, float limit) { return limit < v ? limit : v; }
  static MOESAIC_INLINE float at_least(float v, float limit) { return v < limit ? limit : v; }
#endif
};

template <class V>
MOESAIC_INLINE V sigmoid(V v) {
  return Math<V>::reciprocal(V(1.F) + Math<V>::exp(V(0.F) - v));
}

// Near zero the form with an exponential cancels, so the Taylor series takes over.
template <class V>
MOESAIC_INLINE V hyperbolic_tangent(V v) {
  const V square = v * v;
  const V tail = V(2.F / 15) + square * (V(-17.F / 315) + square * V(62.F / 2835));
  const V series = v + v * square * (V(-1.F / 3) + square * tail);
  return Math<V>::select(square < V(0.09F), series, V(2.F) * sigmoid(v + v) - V(1.F));
}

// The standard normal distribution function, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
template <class V>
MOESAIC_INLINE V normal_cdf(V v) {
  const auto negative = v < V(0.F);
  const V t = Math<V>::reciprocal(V(1.F) + V(0.2316419F) * Math<V>::select(negative, V(0.F) - v, v));
  const V high = V(1.781477937F) + t * (V(-1.821255978F) + t * V(1.330274429F));
  const V polynomial = t * (V(0.319381530F) + t * (V(-0.356563782F) + t * high));
  const V tail = V(0.3989422804F) * Math<V>::exp(V(-0.5F) * v * v) * polynomial;
  return Math<V>::select(negative, tail, V(1.F) - tail);
}

}  // namespace moesaic
