// Multiplies one row by 4-bit weights as bytes, which with AVX2 takes fewer instructions than making floats of them.
//
// The inputs of a lane become multiples of one power of two, and each is split into three digits. That holds a bf16
// number down to 2^-14 of the lane's largest. Nothing is rounded: a chunk with an input that does not fit is marked,
// and is multiplied as floats.
#pragma once

#include <algorithm>
#include <ranges>

#include "cpu/simd/encodings.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Specialised where an encoding can be multiplied like this. The vectors of a chunk lie kStride apart.
template <class Encoding, int kStride>
struct Digits {
  static constexpr bool kExist = false;
};

#if defined(__AVX2__) && !defined(__AVX512F__)
template <class Codec>
concept HasSmallHalves = Codec::kBits == 4 && std::ranges::all_of(std::views::iota(0U, 16U), [](uint32_t code) {
                           const float halves = 2 * Codec::decode(code);
                           return halves == static_cast<float>(std::clamp(static_cast<int>(halves), -16, 16));
                         });

template <HasSmallHalves Codec, int kStride>
class Digits<Quantised<Codec>, kStride> {
 public:
  static constexpr bool kExist = true;

  static MOESAIC_INLINE void stage(const Words* phases, Words* digits) {
    Words largest = broadcast(32U << 23);  // keeps the unit and its inverse normal
    MOESAIC_UNROLL
    for (int i = 0; i < kPhases; ++i) largest = kLargest(largest, phases[i * kStride] & 0x7f800000U);
    const auto unit = bit_cast<Floats>(largest - (21U << 23));
    const auto inverse = bit_cast<Floats>(((2U * 127 + 21) << 23) - largest);

    Words bytes[kDigits][2] = {};
    Ints sum = {};
    Ints lost = {};
    MOESAIC_UNROLL
    for (int i = 0; i < kPhases; ++i) {
      const auto value = bit_cast<Floats>(phases[i * kStride]);
      const auto whole = bit_cast<Ints>(_mm256_cvttps_epi32(value * inverse));
      const Ints top = ((whole >> 14) + 1) >> 1;  // takes the carry of the middle digit, which is signed
      const Ints parts[kDigits] = {whole & 127, signed_byte(whole >> 7), signed_byte(-top)};
      Ints held = {};
      MOESAIC_UNROLL
      for (int digit = 0; digit < kDigits; ++digit) {
        held += parts[digit] * kPlaces[digit];
        bytes[digit][i % 2] |= bit_cast<Words>(parts[digit] & 0xff) << (i / 2 * 8);
      }
      lost |= to_floats(held) * unit != value;
      sum += held;
    }
    MOESAIC_UNROLL
    for (int i = 0; i < 2 * kDigits; ++i) digits[i * kStride] = bytes[i / 2][i % 2];
    digits[kStart] = bit_cast<Words>(sum * -kOffset);
    digits[kWorth] = _mm256_movemask_ps(bit_cast<Floats>(lost)) == 0 ? bit_cast<Words>(unit / 2) : Words{};
  }

  [[nodiscard]] static MOESAIC_INLINE bool hold(const Words* digits) { return digits[kWorth][0] != 0; }

  // The sums of each lane, before the weights' scales.
  [[nodiscard]] static MOESAIC_INLINE Floats multiply(Words codes, const Words* digits) {
    const auto halves = [](Words nibbles) {
      const auto entry = [](int code) { return static_cast<int>(2 * Codec::decode(code)) + kOffset; };
      return bit_cast<__m256i>(look_up_bytes(bit_cast<Bytes>(nibbles) & 15, entry));
    };
    const __m256i weights[2] = {halves(codes), halves(codes >> 4)};
    auto sums = bit_cast<Ints>(digits[kStart]);
    MOESAIC_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
      const auto products = [&](int i) {
        return _mm256_maddubs_epi16(weights[i], bit_cast<__m256i>(digits[(2 * digit + i) * kStride]));
      };
      const __m256i place = _mm256_set1_epi16(kPlaces[digit]);
      sums += bit_cast<Ints>(_mm256_madd_epi16(_mm256_add_epi16(products(0), products(1)), place));
    }
    return to_floats(sums) * bit_cast<Floats>(digits[kWorth]);
  }

 private:
  static constexpr int kPhases = Quantised<Codec>::kPhases;
  static constexpr int kDigits = 3;
  static constexpr int16_t kPlaces[kDigits] = {1, 128, -32768};
  static constexpr int kOffset = 16;  // makes the weights unsigned, as the instruction needs
  // After two vectors for each digit come what takes that offset out of the sums, and what a sum of 1 is worth.
  static constexpr int kStart = 2 * kDigits * kStride;
  static constexpr int kWorth = kStart + kStride;
};
#endif

}  // namespace moesaic::cpu::MOESAIC_ISA
