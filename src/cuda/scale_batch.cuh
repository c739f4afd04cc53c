// Loads and widens several scales at once, whose dtype is known only at run time.
#pragma once

#include <cuda_fp8.h>

#include "cuda/element.cuh"

namespace moesaic::cuda {

// widen_float() for several numbers, in place and with one choice of dtype. They are then multiplied by `factor`.
template <int kCount>
__device__ __forceinline__ void widen_floats(DType dtype, float factor, uint32_t (&words)[kCount]) {
  const auto each = [&](auto to_float) {
#pragma unroll
    for (uint32_t& word : words) word = __float_as_uint(to_float(word) * factor);
  };
  if (dtype == DType::kFloat8E8M0) {
    each([](uint32_t bits) {  // 255 becomes infinity, and then NaN
      const float scale = __uint_as_float(max(bits << 23, 1U << 22));
      return fmaf(scale, 0, scale);
    });
  } else if (dtype == DType::kFloat8E4M3) {
    each([](uint32_t bits) { return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3)); });
  } else if (dtype == DType::kFloat16) {
    each([](uint32_t bits) { return from_fp16(bits); });
  } else {
    each([shift = dtype == DType::kFloat32 ? 0 : 16](uint32_t bits) { return __uint_as_float(bits << shift); });
  }
}

// The same from two neighbouring `words` to a pair of Elements, for a `factor` that is a power of two. A value of one
// byte lies at `byte` of its word, whose top byte is zero. Such values are widened two at a time, and their words kept.
template <class Element, int kCount>
__device__ __forceinline__ void widen_pairs(DType dtype, float factor, uint32_t (&words)[2 * kCount], int byte,
                                            uint32_t (&pairs)[kCount]) {
  const auto each = [&](auto to_pair) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pairs[i] = bit_cast<uint32_t>(to_pair(words[2 * i], words[2 * i + 1]));
  };
  if (dtype == DType::kFloat8E8M0) {
    each([&](uint32_t one, uint32_t other) {
      const uint32_t bytes = __byte_perm(one, other, 0x3430 + 0x101 * byte);
      const auto scales = bit_cast<__nv_bfloat162>(__vmaxu2(bytes << 7, 0x00400040U));
      const auto pair = __hfma2(scales, {}, __hmul2_rn(scales, __float2bfloat162_rn(factor)));
      if constexpr (std::is_same_v<Element, __half>) {
        return __float22half2_rn(__bfloat1622float2(pair));
      } else {
        return pair;
      }
    });
  } else if (dtype == DType::kFloat8E4M3) {
    each([&](uint32_t one, uint32_t other) {
      const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(__byte_perm(one, other, 0x40 + 0x11 * byte), __NV_E4M3);
      return __hmul2_rn(round_pair<Element>(__low2float(scales), __high2float(scales)),
                        round_pair<Element>(factor, factor));
    });
  } else {
    widen_floats(dtype, factor, words);
    each([](uint32_t one, uint32_t other) { return pack_pair<Element>(__uint_as_float(one), __uint_as_float(other)); });
  }
}

// Loads value i of `size` bytes from address_of(i), with one choice of size.
template <int kCount, class AddressOf>
__device__ __forceinline__ void load_values(int size, uint32_t (&words)[kCount], AddressOf address_of) {
  const auto each = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) load(words[i], address_of(i));
  };
#define MOESAIC_LOAD(type) \
  [](uint32_t& word, const void* at) { asm("ld.global.nc.L2::256B." type " %0, [%1];" : "=r"(word) : "l"(at)); }
  size == 1 ? each(MOESAIC_LOAD("u8")) : size == 2 ? each(MOESAIC_LOAD("u16")) : each(MOESAIC_LOAD("u32"));
#undef MOESAIC_LOAD
}

}  // namespace moesaic::cuda
