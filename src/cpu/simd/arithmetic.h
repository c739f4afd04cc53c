// The two ways to multiply. An operand is a vector of 32-bit words, each of which holds kDepth numbers
// that add to the same sum.
#pragma once

#include "cpu/simd/vector.h"

namespace moesaic::cpu::MOESAIC_ISA {

#ifdef __AMX_BF16__
inline constexpr bool kHasTiles = true;
#else
inline constexpr bool kHasTiles = false;
#endif

struct Fp32Arithmetic {
  static constexpr int kDepth = 1;

  // Operand `index` of the kCount / kDepth that hold these values.
  template <int kCount>
  static MOESAIC_INLINE Words operand(const Floats (&values)[kCount], int index) {
    return bit_cast<Words>(values[index]);
  }
  // The same for a chunk of weights, before zero point and scale.
  template <class Encoding>
  static MOESAIC_INLINE Words operand(const Encoding& encoding, typename Encoding::Codes codes, int index) {
    return bit_cast<Words>(encoding.phase(codes, index));
  }
  static MOESAIC_INLINE Floats multiply_add(Floats sums, Words a, Words b) {
    return sums + bit_cast<Floats>(a) * bit_cast<Floats>(b);
  }
};

// Joins each bf16 number of `low` with that of `high`.
MOESAIC_INLINE void pair_up(Shorts low, Shorts high, Words (&out)[2]) {
  out[0] = bit_cast<Words>(shuffle<zipped_lanes<2 * kLanes, 0>>(low, high));
  out[1] = bit_cast<Words>(shuffle<zipped_lanes<2 * kLanes, 1>>(low, high));
}

#ifdef __AVX512BF16__
// Rounds to bf16, and joins each lane of `low` with that of `high`.
MOESAIC_INLINE Words pair_up(Floats low, Floats high) {
  const auto rounded = bit_cast<Shorts>(_mm512_cvtne2ps_pbh(high, low));
  return bit_cast<Words>(shuffle<zipped_lanes<kLanes, 0>, Shorts>(rounded, rounded));
}

// Products are exact and sums are fp32, but subnormal numbers count as zero.
struct Bf16Arithmetic {
  static constexpr int kDepth = 2;

  template <int kCount>
  static MOESAIC_INLINE Words operand(const Floats (&values)[kCount], int index) {
    return pair_up(values[index], values[index + kCount / 2]);
  }
  template <class Encoding>
  static MOESAIC_INLINE Words operand(const Encoding& encoding, typename Encoding::Codes codes, int index) {
    return encoding.pair(codes, index);
  }
  static MOESAIC_INLINE Floats multiply_add(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
};
#endif

}  // namespace moesaic::cpu::MOESAIC_ISA
