// How a vector of stored weights becomes numbers: the formats of core/formats.h, a vector at a time.
//
// A chunk is kPhases * kLanes consecutive weights of a stored row, and lane i of its Codes holds the
// weights from kPhases * i on. phase(codes, j) is weight j of every lane, so decoding never moves data
// between lanes, and one scale serves a lane in all phases. pair(codes, j) is the phases j and
// j + kPhases / 2 together, as bf16.
#pragma once

#include "core/formats.h"
#include "cpu/simd/arithmetic.h"

namespace moesaic::cpu::MOESAIC_ISA {

template <DType kDType>
struct Plain {
  using Codes = std::conditional_t<kDType == DType::kFloat32, Words, HalfWords>;
  static constexpr int kPhases = 1;
  static constexpr bool kScaled = false;

  [[nodiscard]] MOESAIC_INLINE Floats phase(Codes codes, int /*index*/) const {
    if constexpr (kDType == DType::kFloat32) return bit_cast<Floats>(codes);
    if constexpr (kDType == DType::kBFloat16) return widen_bf16(codes);
    if constexpr (kDType == DType::kFloat16) return widen_fp16(codes);
  }
};

struct Bf16Pairs {
  using Codes = Words;
  static constexpr int kPhases = 2;
  static constexpr bool kScaled = false;

  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) {
    return bit_cast<Floats>(index == 0 ? codes << 16 : codes & 0xffff0000U);
  }
  [[nodiscard]] static MOESAIC_INLINE Words pair(Words codes, int /*index*/) { return codes; }
};

// Decodes the float of 1 + kExponent + kMantissa bits at the top of each lane. Nothing on the way is
// an fp32 subnormal, which would be slow.
template <int kExponent, int kMantissa>
MOESAIC_INLINE Floats decode_small_float(Words top) {
  constexpr uint32_t kRebias = (128U - (1U << (kExponent - 1))) << 23;
  constexpr uint32_t kMagnitude = ((1U << (kExponent + kMantissa)) - 1) << (23 - kMantissa);
  const auto if_normal = bit_cast<Floats>((top >> (8 - kExponent) & kMagnitude) + kRebias);
  const Floats if_subnormal = 2.F * if_normal - bit_cast<float>(kRebias + (1U << 23));
  return bit_cast<Floats>(bit_cast<Words>(kSmallest(if_normal, if_subnormal)) | (top & 0x80000000U));
}

MOESAIC_INLINE Floats decode_e4m3(Words top) {
  return (~top & 0x7f000000U) == 0 ? broadcast(quiet_nan()) : decode_small_float<4, 3>(top);
}

MOESAIC_INLINE Floats decode_e8m0(Words bytes) {
  return bit_cast<Floats>(bytes << 23 | (bytes - 1 >= 254 ? broadcast(1U << 22) : Words{}));
}

template <class Codec>
struct Packed {
  using Codes = Words;
  static constexpr int kPhases = 32 / Codec::kBits;
  static constexpr bool kScaled = true;

  static MOESAIC_INLINE Words at_top(Words codes, int index) { return codes << (32 - Codec::kBits * (index + 1)); }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 looks up the two bytes of each code's bf16, 32 codes at a time. The phases share all but the last step.
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

template <class Entry>
MOESAIC_INLINE __m256i byte_table(Entry entry) {
  return [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
    return _mm256_setr_epi8(static_cast<char>(entry(kByte % 16))...);
  }(std::make_integer_sequence<int, kVectorBytes>());
}

// Byte i of the result is entry(indices[i]), for indices below 16.
template <class Entry>
MOESAIC_INLINE Bytes look_up_bytes(Bytes indices, Entry entry) {
  return bit_cast<Bytes>(_mm256_shuffle_epi8(byte_table(entry), bit_cast<__m256i>(indices)));
}

// Orders the bytes so that join_bytes() brings each back to its own lane.
MOESAIC_INLINE Words low_halves_first(Words codes) {
  const auto source = [](int byte) { return byte % 8 / 2 * 4 + byte / 8 * 2 + byte % 2; };
  return bit_cast<Words>(_mm256_shuffle_epi8(bit_cast<__m256i>(codes), byte_table(source)));
}

// The number that was looked up for byte `byte` of each lane.
MOESAIC_INLINE Floats join_bytes(Bytes low, Bytes high, int byte) {
  const auto a = bit_cast<__m256i>(low);
  const auto b = bit_cast<__m256i>(high);
  const auto both = bit_cast<Words>(byte < 2 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpackhi_epi8(a, b));
  return Bf16Pairs::phase(both, byte % 2);
}
#endif

// Both 4-bit formats.
template <class Codec>
struct Quantised : Packed<Codec> {
  template <int... kCode>
  static MOESAIC_INLINE Floats values(std::integer_sequence<int, kCode...> /*codes*/) {
    return Floats{Codec::decode(kCode)...};
  }
  static MOESAIC_INLINE Floats first_values() { return values(std::make_integer_sequence<int, kLanes>()); }

#if defined(__AVX2__) && !defined(__AVX512F__)
  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) {
    const Bytes nibbles = bit_cast<Bytes>(low_halves_first(codes) >> (4 * (index % 2))) & 15;
    return join_bytes(look_up_bytes(nibbles, [](int code) { return bit_cast<uint32_t>(Codec::decode(code)) >> 16; }),
                      look_up_bytes(nibbles, [](int code) { return bit_cast<uint32_t>(Codec::decode(code)) >> 24; }),
                      index / 2);
  }
#else
  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) {
    const Words low = codes >> (4 * index);
    if constexpr (kLanes == 16) {
      return look_up(first_values(), low);
    } else if constexpr (Codec::kFormat == Format::kInt4) {
      return to_floats(bit_cast<Ints>(low & 15)) + Codec::decode(0);
    } else {
      return decode_small_float<2, 1>(low << 28);
    }
  }
#endif

#ifdef __AVX512BF16__
  [[nodiscard]] static MOESAIC_INLINE Words pair(Words codes, int index) {
    // The table is there twice, because the instruction reads five bits of each index.
    const HalfWords values = narrow(bit_cast<Words>(first_values()) >> 16);
    const __m512i table = _mm512_maskz_broadcast_i64x4(0xff, bit_cast<__m256i>(values));
    return bit_cast<Words>(_mm512_permutexvar_epi16(bit_cast<__m512i>(codes >> (4 * index)), table));
  }
#endif
};

template <>
struct Quantised<Codec<Format::kInt8>> : Packed<Codec<Format::kInt8>> {
  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) {
    return to_floats(bit_cast<Ints>(at_top(codes, index)) >> 24);
  }
#ifdef __AVX512BF16__
  [[nodiscard]] static MOESAIC_INLINE Words pair(Words codes, int index) {
    return bit_cast<Words>(phase(codes, index)) >> 16 | bit_cast<Words>(phase(codes, index + 2));
  }
#endif
};

#ifdef __AVX512BF16__
// Looks up the two bytes of each code's bf16, 64 codes at a time.
template <>
struct Quantised<Codec<Format::kFp8>> : Packed<Codec<Format::kFp8>> {
  struct Tables {
    uint8_t low[128];
    uint8_t high[128];

    Tables() : low(), high() {
      for (uint32_t code = 0; code < 128; ++code) {
        low[code] = to_bf16(from_e4m3(code)) & 0xff;
        high[code] = to_bf16(from_e4m3(code)) >> 8;
      }
    }
    static const Tables& get() {
      static const Tables kTables;
      return kTables;
    }
  };
  const Tables* tables = &Tables::get();

  static MOESAIC_INLINE Words look_up_bytes(const uint8_t* table, Words codes) {
    return bit_cast<Words>(
        _mm512_permutex2var_epi8(load<__m512i>(table), bit_cast<__m512i>(codes), load<__m512i>(table + 64)));
  }
  [[nodiscard]] MOESAIC_INLINE Words pair(Words codes, int index) const {
    const auto low = bit_cast<Shorts>(look_up_bytes(tables->low, codes));
    const auto high = bit_cast<Shorts>(look_up_bytes(tables->high, codes) | (codes & 0x80808080U));
    return bit_cast<Words>(index == 0 ? high << 8 | (low & 0xff) : (high & 0xff00) | low >> 8);
  }
  [[nodiscard]] MOESAIC_INLINE Floats phase(Words codes, int index) const {
    return Bf16Pairs::phase(pair(codes, index % 2), index / 2);
  }
};
#elif defined(__AVX2__) && !defined(__AVX512F__)
// Each byte follows from one nibble, as if the code were a normal number. NaN and the eight subnormals, which lie at
// the start once 1 is added, are then put right.
template <>
struct Quantised<Codec<Format::kFp8>> : Packed<Codec<Format::kFp8>> {
  static MOESAIC_INLINE uint32_t as_normal(uint32_t code) {
    return (code & 0x80) << 8 | ((code & 0x7f) + (120 << 3)) << 4;
  }
  static MOESAIC_INLINE uint32_t correction(int place) {
    const uint32_t code = (place - 1) & 0x7f;
    return as_normal(code) ^ bit_cast<uint32_t>(from_e4m3(code)) >> 16;
  }

  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) {
    const Words words = low_halves_first(codes);
    const Bytes places = kSmallest((bit_cast<Bytes>(words) + 1) & 0x7f, Bytes{} + 9);
    const Bytes low = bit_cast<Bytes>(words << 4) & 0xf0;
    const Bytes high =
        look_up_bytes(bit_cast<Bytes>(words >> 4) & 15, [](int top) { return as_normal(top << 4) >> 8; });
    return join_bytes(low ^ look_up_bytes(places, [](int place) { return correction(place); }),
                      high ^ look_up_bytes(places, [](int place) { return correction(place) >> 8; }), index);
  }
};
#else
template <>
struct Quantised<Codec<Format::kFp8>> : Packed<Codec<Format::kFp8>> {
  [[nodiscard]] static MOESAIC_INLINE Floats phase(Words codes, int index) { return decode_e4m3(at_top(codes, index)); }
};
#endif

// Returns visit(encoding) for weights that are not quantised.
template <class Visitor>
auto with_plain_encoding(const WeightStack& weights, Visitor visit) {
  const DType dtype = weights.data.first.dtype;
  if (dtype == DType::kBFloat16) return visit(Bf16Pairs());
  if (dtype == DType::kFloat16) return visit(Plain<DType::kFloat16>());
  return visit(Plain<DType::kFloat32>());
}

// Returns visit(encoding, arithmetic) for these weights. `in_bf16` allows products of bf16 numbers.
template <class Visitor>
auto with_encoding(const WeightStack& weights, [[maybe_unused]] bool in_bf16, Visitor visit) {
  const auto quantised = [&](auto arithmetic) {
    return with_codec(weights.format, [&]<class Codec>(Codec) { return visit(Quantised<Codec>(), arithmetic); });
  };
#ifdef __AVX512BF16__
  if (in_bf16 && weights.format != Format::kPlain) return quantised(Bf16Arithmetic());
  if (in_bf16 && weights.data.first.dtype == DType::kBFloat16) return visit(Bf16Pairs(), Bf16Arithmetic());
#endif
  if (weights.format != Format::kPlain) return quantised(Fp32Arithmetic());
  return with_plain_encoding(weights, [&](auto encoding) { return visit(encoding, Fp32Arithmetic()); });
}

}  // namespace moesaic::cpu::MOESAIC_ISA
