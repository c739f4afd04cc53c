// Vectors of this instruction set's own width, on the compiler's vector types.
#pragma once

#include <utility>

#include "core/scalar.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace moesaic::cpu::MOESAIC_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif
inline constexpr int kVectorBytes = 4 * kLanes;

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one for each lane

MOESAIC_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
MOESAIC_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

template <class Vector>
MOESAIC_INLINE Vector load(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof(vector));
  return vector;
}

// Reads only the first `bytes` bytes, which may be none or more than a vector. The rest is zero.
template <class Vector>
MOESAIC_INLINE Vector load_first(const void* address, int64_t bytes) {
  const int64_t count = smaller(larger(bytes, 0), sizeof(Vector));
#ifdef __AVX512F__
  const __m512i loaded = _mm512_maskz_loadu_epi8(count == 64 ? ~0ULL : (1ULL << count) - 1, address);
  return load<Vector>(&loaded);
#else
  Vector vector = {};
  memcpy(&vector, address, count);
  return vector;
#endif
}

template <class Vector>
MOESAIC_INLINE void store(void* address, Vector vector) {
  memcpy(address, &vector, sizeof(vector));
}

MOESAIC_INLINE Floats broadcast(float value) { return value - Floats{}; }  // subtracting keeps -0
MOESAIC_INLINE Words broadcast(uint32_t value) { return value + Words{}; }

template <int... kLane>
MOESAIC_INLINE Words as_words(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Words{kLane...};
}
MOESAIC_INLINE Words lane_numbers() { return as_words(std::make_integer_sequence<int, kLanes>()); }

// Lane i of the result is lane kSource(i) of `a` followed by `b`.
template <int (*kSource)(int), class Vector, int... kLane>
MOESAIC_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kSource(kLane)...});
#endif
}
template <int (*kSource)(int), class Vector>
MOESAIC_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>());
}

// Sources for shuffle().
constexpr int even_lanes(int lane) { return 2 * lane; }
constexpr int odd_lanes(int lane) { return 2 * lane + 1; }
template <int kSize, int kHalf>
constexpr int zipped_lanes(int lane) {
  return lane % 2 * kSize + kHalf * kSize / 2 + lane / 2;
}
template <int kDistance>
constexpr int partner_lanes(int lane) {
  return lane ^ kDistance;
}

// Lane i of the result is table[indices[i] % kLanes].
MOESAIC_INLINE Floats look_up(Floats table, Words indices) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, bit_cast<__m512i>(indices), table);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(table, bit_cast<__m256i>(indices));
#else
  return Floats{table[indices[0] % 4], table[indices[1] % 4], table[indices[2] % 4], table[indices[3] % 4]};
#endif
}

inline constexpr auto kSum = [](auto a, auto b) { return a + b; };
inline constexpr auto kLargest = [](auto a, auto b) { return a < b ? b : a; };
inline constexpr auto kSmallest = [](auto a, auto b) { return a < b ? a : b; };

// Folds all the lanes together, and leaves the result in each of them.
template <int kDistance = kLanes / 2, class Vector, class Operation>
MOESAIC_INLINE Vector fold(Vector vector, Operation operation) {
  vector = operation(vector, shuffle<partner_lanes<kDistance>>(vector, vector));
  if constexpr (kDistance > 1) vector = fold<kDistance / 2>(vector, operation);
  return vector;
}

MOESAIC_INLINE Words widen(HalfWords halves) { return __builtin_convertvector(halves, Words); }

// Reads one byte for each lane.
MOESAIC_INLINE Words widen_bytes(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

MOESAIC_INLINE Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

// The low byte of each lane.
MOESAIC_INLINE Ints signed_byte(Ints values) { return bit_cast<Ints>(bit_cast<Words>(values) << 24) >> 24; }

// Each word must fit.
MOESAIC_INLINE HalfWords narrow(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto both = bit_cast<__m256i>(words);
  return bit_cast<HalfWords>(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

MOESAIC_INLINE Floats widen_bf16(HalfWords halves) { return bit_cast<Floats>(widen(halves) << 16); }

// Rounds to nearest even.
MOESAIC_INLINE HalfWords narrow_bf16(Floats values) {
#ifdef __AVX512BF16__
  constexpr int kSubnormal = 0x20;  // which the processor's own conversion would flush
  if (_mm512_fpclass_ps_mask(values, kSubnormal) == 0) [[likely]]
    return bit_cast<HalfWords>(_mm512_cvtneps_pbh(values));
#endif
  const auto bits = bit_cast<Words>(values);
  return narrow((values != values ? bits | 1U << 22 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

MOESAIC_INLINE Floats widen_fp16(HalfWords halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#else
  // Moves the exponent's bias from 15 to 127. A subnormal is an integer times 2^-24.
  const Words bits = widen(halves);
  const Words magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (magnitude >= 0x7c00 ? broadcast(224U << 23) : broadcast(112U << 23));
  const Floats subnormal = to_floats(bit_cast<Ints>(magnitude)) * 0x1p-24F;
  return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Words>(subnormal) : normal) | (bits & 0x8000) << 16);
#endif
}

MOESAIC_INLINE HalfWords narrow_fp16(Floats values) {
#if defined(__AVX512F__)
  return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<HalfWords>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  return HalfWords{to_fp16(values[0]), to_fp16(values[1]), to_fp16(values[2]), to_fp16(values[3])};
#endif
}

}  // namespace moesaic::cpu::MOESAIC_ISA
