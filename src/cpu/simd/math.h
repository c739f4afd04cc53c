// Lets the functions of core/ work on a vector.
#pragma once

#include "core/activation.h"
#include "cpu/simd/vector.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Several vectors as one number of core/math.h. Each step of a formula is taken for all of them before the next: a core
// does not look far enough ahead to overlap whole formulas.
template <int kCount>
struct Reals {
  Floats vectors[kCount];

  Reals() = default;
  MOESAIC_INLINE explicit Reals(Floats values) { MOESAIC_UNROLL for (Floats& vector : vectors) vector = values; }
  MOESAIC_INLINE explicit Reals(float value) : Reals(broadcast(value)) {}

  // Vector i of the result is make(i).
  template <class Make>
  static MOESAIC_INLINE Reals each(const Make& make) {
    Reals result;
    MOESAIC_UNROLL for (int i = 0; i < kCount; ++i) result.vectors[i] = make(i);
    return result;
  }
  MOESAIC_INLINE Floats operator[](int i) const { return vectors[i]; }

  friend MOESAIC_INLINE Reals operator+(Reals a, Reals b) {
    return each([&](int i) { return a[i] + b[i]; });
  }
  friend MOESAIC_INLINE Reals operator-(Reals a, Reals b) {
    return each([&](int i) { return a[i] - b[i]; });
  }
  friend MOESAIC_INLINE Reals operator*(Reals a, Reals b) {
    return each([&](int i) { return a[i] * b[i]; });
  }

  struct Less {
    Reals left;
    Reals right;
  };
  friend MOESAIC_INLINE Less operator<(Reals a, Reals b) { return {a, b}; }
};
using Real = Reals<1>;

}  // namespace moesaic::cpu::MOESAIC_ISA

template <int kCount>
struct moesaic::Math<moesaic::cpu::MOESAIC_ISA::Reals<kCount>> {
  using V = cpu::MOESAIC_ISA::Reals<kCount>;

  static MOESAIC_INLINE V select(V::Less less, V yes, V no) {
    return V::each([&](int i) { return less.left[i] < less.right[i] ? yes[i] : no[i]; });
  }
  static MOESAIC_INLINE V reciprocal(V v) {
    return V::each([&](int i) { return 1.F / v[i]; });
  }
  static MOESAIC_INLINE V at_most(V v, float limit) { return select(V(limit) < v, V(limit), v); }
  static MOESAIC_INLINE V at_least(V v, float limit) { return select(v < V(limit), V(limit), v); }

  // Within 2 ulp, with overflow to infinity and gradual underflow.
  static MOESAIC_INLINE V exp(V x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
    x = at_most(at_least(x, -104.F), 89.F);

    // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
    const V shifted = x * V(1.442695041F) + V(kRounder);
    const V n = shifted - V(kRounder);
    const V r = (x - n * V(0.693359375F)) + n * V(2.12194440e-4F);
    const V high = V(1.F / 24) + r * (V(1.F / 120) + r * (V(1.F / 720) + r * V(1.F / 5040)));
    const V series = V(1.F) + r * (V(1.F) + r * (V(0.5F) + r * (V(1.F / 6) + r * high)));

    // 2^n may not be a normal float, but its two halves are.
    return V::each([&](int i) {
      using cpu::MOESAIC_ISA::Floats, cpu::MOESAIC_ISA::Words;
      const Words biased = bit_cast<Words>(shifted[i]) - bit_cast<uint32_t>(kRounder) + 2 * 127;
      const Words half = biased >> 1;
      return series[i] * bit_cast<Floats>(half << 23) * bit_cast<Floats>((biased - half) << 23);
    });
  }
};
