// Eight neighbouring codes of a weight format, decoded into four registers of two 16-bit weights. Pair j has codes j
// and j + 4, which lie 16 or 32 bits apart already.
//
// core/formats.h says what the codes mean. These reach the same values in a few instructions a pair, which is all the
// time that there is at full memory bandwidth. A weight is
//
//   (raw(codes, j) - kRawZero - zero point) * (scale * kScaleFactor) * kSumFactor
//
// where the last factor is applied to the sums.
#pragma once

#include <cuda_fp8.h>

#include "core/formats.h"
#include "cuda/element.cuh"

namespace moesaic::cuda {

template <Format kFormat, class Element>
struct PairDecoder;

// Logic on three words, as one instruction. The compiler makes two of it where two operands are constants.
template <auto kFunction>
__device__ __forceinline__ uint32_t logic(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kFunction(0xf0, 0xcc, 0xaa) & 0xff));
  return result;
}
constexpr int choose(int mask, int one, int other) { return (one & mask) | (other & ~mask); }
constexpr int mask_and_set(int bits, int mask, int set) { return (bits & mask) | set; }

// A shift as a multiply, which leaves the logic unit to the masks. Every block is one thread high, but ptxas does not
// know that, and so cannot make a shift of it again.
__device__ __forceinline__ uint32_t shifted_left(uint32_t bits, int places) {
  if (places > 0) asm("mul.lo.u32 %0, %0, %1;" : "+r"(bits) : "r"(blockDim.y << places));
  return bits;
}

// Masked bits become the low ones of a number whose last place is 1.
template <class Element>
struct Integers {
  static constexpr bool kHalf = std::is_same_v<Element, __half>;
  static constexpr float kBase = kHalf ? 1024 : 128;

  static __device__ __forceinline__ Pair<Element> above_base(uint32_t bits, uint32_t mask) {
    return bit_cast<Pair<Element>>(logic<mask_and_set>(bits, mask, kHalf ? 0x64006400 : 0x43004300));
  }
};

// The sign goes to the sign bit and the other three bits around the end of the exponent, so that e2m1's subnormal
// stays one.
template <class Element>
struct PairDecoder<Format::kFp4, Element> {
  using Codes = uint32_t;
  static constexpr bool kHasZeros = false;
  static constexpr float kRawZero = 0;
  static constexpr bool kHalf = std::is_same_v<Element, __half>;
  // A bf16 scale can make up for most of the missing exponent bias, and the sums for the rest. fp16 lacks the range.
  static constexpr float kScaleFactor = kHalf ? 1.F : 0x1p94F;
  static constexpr float kSumFactor = kHalf ? 1.F : 0x1p32F;

  // Two pairs, kApart codes apart, share the work of moving their signs away from their magnitudes.
  static __device__ __forceinline__ Pair<Element> raw(uint32_t codes, int j) {
    constexpr int kApart = kHalf ? 2 : 1;
    constexpr int kPlace = kHalf ? 9 : 6;
    constexpr uint32_t kMagnitudes = 0x00070007U << kPlace;
    const int upper = j | kApart;
    const auto moved_to = [&](int place) {
      return place >= 4 * upper ? shifted_left(codes, place - 4 * upper) : codes >> (4 * upper - place);
    };
    const uint32_t both = logic<choose>(kMagnitudes | kMagnitudes >> 4 * kApart, moved_to(kPlace), moved_to(12));
    const auto pair = bit_cast<Pair<Element>>(shifted_left(both, 4 * (upper - j)) & (kMagnitudes | 0x80008000U));
    if constexpr (kHalf) return pair * __float2half2_rn(0x1p14F);
    return pair;
  }
};

template <class Element>
struct PairDecoder<Format::kInt4, Element> {
  using Codes = uint32_t;
  static constexpr bool kHasZeros = true;
  static constexpr float kRawZero = Integers<Element>::kBase - Codec<Format::kInt4>::decode(0);
  static constexpr float kScaleFactor = 1;
  static constexpr float kSumFactor = 1;

  static __device__ __forceinline__ Pair<Element> raw(uint32_t codes, int j) {
    return Integers<Element>::above_base(codes >> 4 * j, 0x000f000f);
  }
};

// bf16 has room for seven bits only, so the sign bit's worth is subtracted from them.
template <class Element>
struct PairDecoder<Format::kInt8, Element> {
  using Codes = uint2;
  static constexpr bool kHasZeros = true;
  static constexpr float kRawZero = 0;
  static constexpr float kScaleFactor = 1;
  static constexpr float kSumFactor = 1;

  static __device__ __forceinline__ Pair<Element> raw(uint2 codes, int j) {
    const uint32_t bytes = __byte_perm(codes.x, codes.y, 0x400 + 0x101 * j);
    return __hsub2_rn(Integers<Element>::above_base(bytes, 0x007f007f),
                      Integers<Element>::above_base(bytes, 0x00800080));
  }
};

// Hopper multiplies FP8 as it is, so only the portable back end decodes it.
template <>
struct PairDecoder<Format::kFp8, __half> {
  using Codes = uint2;
  static constexpr bool kHasZeros = false;
  static constexpr float kRawZero = 0;
  static constexpr float kScaleFactor = 1;
  static constexpr float kSumFactor = 1;

  static __device__ __forceinline__ __half2 raw(uint2 codes, int j) {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_fp8x2_to_halfraw2(__byte_perm(codes.x, codes.y, 0x40 + 0x11 * j), __NV_E4M3);
#else
    // The fields, moved into fp16, are 256 times too small. The NaN alone carries into the top exponent bit.
    const uint32_t high = __byte_perm(codes.x, codes.y, 0x4000 + 0x1010 * j);
    const uint32_t fields = high >> 1 & 0x3f803f80U;
    const uint32_t bits = (high & 0x80008000U) | fields | ((fields + 0x00800080U) & 0x40004000U);
    return bit_cast<__half2>(bits) * __float2half2_rn(256);
#endif
  }
};

// Reorders eight codes so that the pairs 0, 2, 1 and 3 have them in order.
__device__ __forceinline__ uint32_t pair_neighbours(uint32_t codes) {
  return logic<choose>(0x0000f0f0, codes >> 12, logic<choose>(0x0f0f0000, codes << 12, codes));
}
__device__ __forceinline__ uint2 pair_neighbours(uint2 codes) {
  return {__byte_perm(codes.x, codes.y, 0x6240), __byte_perm(codes.x, codes.y, 0x7351)};
}

// Eight codes of each of the two rows that a thread has of a multiply's left operand.
template <class Decoder, class Element>
struct CodedRows {
  typename Decoder::Codes codes[2];
  Pair<Element> scales;  // of both rows, times kScaleFactor
  Pair<Element> zeros;   // plus kRawZero

  [[nodiscard]] __device__ __forceinline__ uint32_t weights(int row, int pair) const {
    const auto own = [&](const Pair<Element>& both) {
      return row == 0 ? Pair<Element>{both.x, both.x} : Pair<Element>{both.y, both.y};
    };
    Pair<Element> values = Decoder::raw(codes[row], pair);
    if constexpr (Decoder::kHasZeros) values = __hsub2_rn(values, own(zeros));
    return bit_cast<uint32_t>(__hmul2_rn(values, own(scales)));
  }
};

}  // namespace moesaic::cuda
