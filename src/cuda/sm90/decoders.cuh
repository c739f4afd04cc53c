// Two neighbouring codes of a weight format, decoded into one register of two 16-bit weights.
//
// core/formats.h says what the codes mean. These reach the same values in a few instructions a pair, which is all the
// time that there is at full memory bandwidth. A weight is
//
//   (raw(codes) - kRawZero - zero point) * (scale * kScaleFactor) * kSumFactor
//
// where the last factor is applied to the sums.
#pragma once

#include "core/formats.h"
#include "cuda/element.cuh"

namespace moesaic::cuda::sm90 {

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;

template <Format kFormat, class Element>
struct PairDecoder;

// The sign goes to the sign bit and the other three bits around the end of the exponent, so that e2m1's subnormal
// stays one. A multiplication spreads the byte to both halves of the register.
template <class Element>
struct PairDecoder<Format::kFp4, Element> {
  using Codes = uint8_t;
  static constexpr bool kHasZeros = false;
  static constexpr float kRawZero = 0;
  static constexpr bool kHalf = std::is_same_v<Element, __half>;
  // A bf16 scale can make up for most of the missing exponent bias, and the sums for the rest. fp16 lacks the range.
  static constexpr float kScaleFactor = kHalf ? 1.F : 0x1p94F;
  static constexpr float kSumFactor = kHalf ? 1.F : 0x1p32F;

  static __device__ __forceinline__ Pair<Element> raw(uint32_t codes) {
    constexpr uint32_t kBothHalves = 0x1001;
    constexpr int kShift = kHalf ? 9 : 6;
    const uint32_t magnitudes = codes * (kBothHalves << kShift) & 0x00070007U << kShift;
    const auto pair = bit_cast<Pair<Element>>(magnitudes | (codes * (kBothHalves << 12) & 0x80008000U));
    if constexpr (kHalf) return pair * __float2half2_rn(0x1p14F);
    return pair;
  }
};

// The codes become the low bits of a number whose last place is 1.
template <class Element>
struct PairDecoder<Format::kInt4, Element> {
  using Codes = uint8_t;
  static constexpr bool kHasZeros = true;
  static constexpr bool kHalf = std::is_same_v<Element, __half>;
  static constexpr float kRawZero = (kHalf ? 1024 : 128) - Codec<Format::kInt4>::decode(0);
  static constexpr float kScaleFactor = 1;
  static constexpr float kSumFactor = 1;

  static __device__ __forceinline__ Pair<Element> raw(uint32_t codes) {
    uint32_t bits = 0;  // (codes * 0x1001 & mask) | base, which the compiler would make two instructions
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
        : "=r"(bits)
        : "r"(codes * 0x1001), "r"(kHalf ? 0x64006400 : 0x43004300));
    return bit_cast<Pair<Element>>(bits);
  }
};

// Likewise, by way of fp32, since bf16 has too few bits.
template <class Element>
struct PairDecoder<Format::kInt8, Element> {
  using Codes = uint16_t;
  static constexpr bool kHasZeros = true;
  static constexpr float kRawZero = 0;
  static constexpr float kScaleFactor = 1;
  static constexpr float kSumFactor = 1;

  static __device__ __forceinline__ Pair<Element> raw(uint32_t codes) {
    const uint32_t biased = codes ^ 0x4b008080U;
    const float low = __uint_as_float(__byte_perm(biased, 0, 0x3220)) - (0x1p23F + 128);
    const float high = __uint_as_float(__byte_perm(biased, 0, 0x3221)) - (0x1p23F + 128);
    return bit_cast<Pair<Element>>(pack_pair<Element>(low, high));
  }
};

}  // namespace moesaic::cuda::sm90
