// A way to multiply a few bf16 rows by 4-bit and INT8 weights with AVX2, which decodes to 16-bit integers in half the
// instructions that it needs for floats.
//
// The inputs of one lane of a chunk become multiples of 2^-14 times the largest one's power of two. That is exact for
// all that are within 2^7 of it. What it loses of the others could matter only beside a far outlier whose own weights
// are zero, so rows with such outliers are not taken.
#pragma once

#include "cpu/simd/encodings.h"
#include "cpu/simd/row.h"

namespace moesaic::cpu::MOESAIC_ISA {

template <class Encoding>
concept HasIntegers = requires { Encoding::kIntegerUnit; };

// Whether the row's largest number is of ordinary size, and within 2^9 of the geometric mean of those that are not
// zero.
inline bool suits_fixed_point(const Row& row) {
  constexpr int kMostBits = 9;
  constexpr int kOrdinary = 64;
  Floats total = {};
  Floats count = {};
  Floats top = {};
  for (int64_t first = 0; first < row.size(); first += kLanes) {
    const Floats values = row.get(first);
    const Floats exponents = to_floats(bit_cast<Ints>(values) >> 23 & 0xff);
    total += exponents;
    count += values != 0 ? broadcast(1.F) : Floats{};
    top = kLargest(top, exponents);
  }
  const float largest = fold(top, kLargest)[0];
  const bool is_ordinary = largest > 127 - kOrdinary && largest < 127 + kOrdinary;
  return is_ordinary && (largest - kMostBits) * fold(count, kSum)[0] <= fold(total, kSum)[0];
}

template <class Encoding>
struct FixedPointArithmetic;

#if defined(__AVX2__) && !defined(__AVX512F__)
// A staged chunk takes as many vectors as in fp32: its pairs of integers, then what their last place is worth, and then
// each lane's sum, for the zero points.
template <class Encoding>
struct FixedPointArithmetic {
  static constexpr int kDepth = 1;
  static constexpr int kPairs = Encoding::kPhases / 2;
  static constexpr int kWorth = kPairs;
  static constexpr int kLaneSum = kPairs + 1;

  static MOESAIC_INLINE Words operand(const Floats (&values)[Encoding::kPhases], int index) {
    Words largest = broadcast(32U << 23);  // keeps both factors normal
    Floats sum = {};
    MOESAIC_UNROLL
    for (const Floats& value : values) {
      largest = kLargest(largest, bit_cast<Words>(value) & 0x7f800000U);
      sum += value;
    }
    if (index == kWorth) return bit_cast<Words>(bit_cast<Floats>(largest) * (0x1p-14F * Encoding::kIntegerUnit));
    if (index >= kLaneSum) return bit_cast<Words>(sum);
    const auto factor = bit_cast<Floats>(((2U * 127 + 14) << 23) - largest);
    const auto rounded = [&](int phase) { return bit_cast<Words>(_mm256_cvtps_epi32(values[phase] * factor)); };
    return (rounded(index) & 0xffff) | rounded(index + kPairs) << 16;
  }

  // The sums of one output over a chunk, before its scale, for kRows rows whose vectors are interleaved in groups of
  // kGroup.
  template <int kGroup, int kRows>
  static MOESAIC_INLINE void multiply(Words codes, const Words* rows, Floats (&sums)[kRows]) {
    Ints integers[kRows] = {};
    MOESAIC_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto weights = bit_cast<__m256i>(Encoding::integer_pair(codes, pair));
      MOESAIC_UNROLL
      for (int row = 0; row < kRows; ++row)
        integers[row] += bit_cast<Ints>(_mm256_madd_epi16(weights, bit_cast<__m256i>(rows[pair * kGroup + row])));
    }
    MOESAIC_UNROLL
    for (int row = 0; row < kRows; ++row)
      sums[row] = to_floats(integers[row]) * bit_cast<Floats>(rows[kWorth * kGroup + row]);
  }

  template <int kGroup, int kRows>
  static MOESAIC_INLINE void subtract(Floats zeros, const Words* rows, Floats (&sums)[kRows]) {
    MOESAIC_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] -= zeros * bit_cast<Floats>(rows[kLaneSum * kGroup + row]);
  }
};
#endif

}  // namespace moesaic::cpu::MOESAIC_ISA
