// Lets the functions of core/ work on a vector.
#pragma once

#include "core/activation.h"
#include "cpu/simd/vector.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Floats, with the constructor from a float that core/math.h asks for.
struct Real {
  Floats lanes;

  Real() = default;
  MOESAIC_INLINE explicit Real(Floats values) : lanes(values) {}
  MOESAIC_INLINE explicit Real(float value) : lanes(broadcast(value)) {}
};

MOESAIC_INLINE Real operator+(Real a, Real b) { return Real(a.lanes + b.lanes); }
MOESAIC_INLINE Real operator-(Real a, Real b) { return Real(a.lanes - b.lanes); }
MOESAIC_INLINE Real operator*(Real a, Real b) { return Real(a.lanes * b.lanes); }
MOESAIC_INLINE Ints operator<(Real a, Real b) { return a.lanes < b.lanes; }

// Within 2 ulp, with overflow to infinity and gradual underflow.
MOESAIC_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
  x = x < -104.F ? broadcast(-104.F) : x;
  x = x > 89.F ? broadcast(89.F) : x;

  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Floats shifted = x * 1.442695041F + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  const Floats high = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const Floats series = 1.F + r * (1.F + r * (0.5F + r * (1.F / 6 + r * high)));

  // 2^n may not be a normal float, but its two halves are.
  const Words biased = bit_cast<Words>(shifted) - bit_cast<uint32_t>(kRounder) + 2 * 127;
  const Words half = biased >> 1;
  return series * bit_cast<Floats>(half << 23) * bit_cast<Floats>((biased - half) << 23);
}

}  // namespace moesaic::cpu::MOESAIC_ISA

template <>
struct moesaic::Math<moesaic::cpu::MOESAIC_ISA::Real> {
  using Real = cpu::MOESAIC_ISA::Real;

  static MOESAIC_INLINE Real select(cpu::MOESAIC_ISA::Ints condition, Real yes, Real no) {
    return Real(condition ? yes.lanes : no.lanes);
  }
  static MOESAIC_INLINE Real exp(Real v) { return Real(cpu::MOESAIC_ISA::exponential(v.lanes)); }
  static MOESAIC_INLINE Real reciprocal(Real v) { return Real(1.F / v.lanes); }
  static MOESAIC_INLINE Real at_most(Real v, float limit) { return select(Real(limit) < v, Real(limit), v); }
  static MOESAIC_INLINE Real at_least(Real v, float limit) { return select(v < Real(limit), Real(limit), v); }
};
