// Moves lanes between the vectors of an array.
#pragma once

#include "cpu/simd/vector.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Deals consecutive numbers out to the vectors in turn: number kCount * i + j goes to lane i of vector j.
template <int kCount>
MOESAIC_INLINE void unzip(Floats (&vectors)[kCount]) {
  MOESAIC_UNROLL
  for (int round = 1; round < kCount; round *= 2) {
    Floats next[kCount];
    MOESAIC_UNROLL
    for (int64_t i = 0; i < kCount / 2; ++i) {
      next[i] = shuffle<even_lanes>(vectors[2 * i], vectors[2 * i + 1]);
      next[i + kCount / 2] = shuffle<odd_lanes>(vectors[2 * i], vectors[2 * i + 1]);
    }
    MOESAIC_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = next[i];
  }
}

// Undoes unzip().
template <int kCount>
MOESAIC_INLINE void zip(Floats (&vectors)[kCount]) {
  MOESAIC_UNROLL
  for (int round = 1; round < kCount; round *= 2) {
    Floats next[kCount];
    MOESAIC_UNROLL
    for (int64_t i = 0; i < kCount / 2; ++i) {
      next[2 * i] = shuffle<zipped_lanes<kLanes, 0>>(vectors[i], vectors[i + kCount / 2]);
      next[2 * i + 1] = shuffle<zipped_lanes<kLanes, 1>>(vectors[i], vectors[i + kCount / 2]);
    }
    MOESAIC_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = next[i];
  }
}

// One round of transpose(), in patterns that are single instructions. Distances 2 and 1 zip within
// each 128 bits; longer ones exchange whole runs of lanes.
template <int kDistance, int kHalf>
constexpr int transposed_lanes(int lane) {
  if (kDistance < 4) return lane % 2 * kLanes + lane / 4 * 4 + kHalf * 2 + lane % 4 / 2;
  return ((lane & kDistance) != 0 ? kLanes + lane - kDistance : lane) + kHalf * kDistance;
}

template <int kDistance = kLanes / 2>
MOESAIC_INLINE void transpose(Words (&square)[kLanes]) {
  MOESAIC_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kDistance) != 0) continue;
    const Words a = square[i];
    const Words b = square[i + kDistance];
    square[i] = shuffle<transposed_lanes<kDistance, 0>>(a, b);
    square[i + kDistance] = shuffle<transposed_lanes<kDistance, 1>>(a, b);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square);
}

// The first four lanes of the result are the sums of the lanes of a, b, c and d.
MOESAIC_INLINE Floats sum_each(Floats a, Floats b, Floats c, Floats d) {
  const auto halve = [](Floats x, Floats y) {
    return shuffle<transposed_lanes<1, 0>>(x, y) + shuffle<transposed_lanes<1, 1>>(x, y);
  };
  Floats sums = halve(halve(a, c), halve(b, d));
  if constexpr (kLanes > 4) sums += shuffle<partner_lanes<4>>(sums, sums);
  if constexpr (kLanes > 8) sums += shuffle<partner_lanes<8>>(sums, sums);
  return sums;
}

}  // namespace moesaic::cpu::MOESAIC_ISA
