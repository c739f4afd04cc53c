// Numbers of a dtype that is known only at run time, on host and device.
#pragma once

#include <cstdint>
#include <cstring>

#include "moesaic/tensor.h"

// Shared code is always inlined: the CPU back end compiles it once per instruction set, and the
// linker must never hand one set's copy to another.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MOESAIC_INLINE __host__ __device__ __forceinline__
#else
#define MOESAIC_INLINE inline __attribute__((always_inline))
#endif

// Unrolls a loop over registers.
#if defined(__CUDA_ARCH__)
#define MOESAIC_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define MOESAIC_UNROLL
#else
#define MOESAIC_UNROLL _Pragma("GCC unroll 32")
#endif

namespace moesaic {

using std::int32_t, std::int64_t, std::size_t, std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;

template <class To, class From>
MOESAIC_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B>
MOESAIC_INLINE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

template <class A, class B>
MOESAIC_INLINE constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

// Kernels ask this on their way to a load, so it is a table in one word and not a chain of branches.
MOESAIC_INLINE constexpr int element_size(DType dtype) {
  constexpr auto entries = [](uint32_t size_log2, auto... dtypes) {
    return ((size_log2 << 2 * static_cast<int>(dtypes)) | ...);
  };
  constexpr uint32_t kTable = entries(3, DType::kFloat64, DType::kInt64) | entries(2, DType::kFloat32, DType::kInt32) |
                              entries(1, DType::kBFloat16, DType::kFloat16, DType::kInt16);
  return 1 << (kTable >> 2 * static_cast<int>(dtype) & 3);
}

MOESAIC_INLINE float quiet_nan() { return bit_cast<float>(0x7fc00000U); }
MOESAIC_INLINE float infinity() { return bit_cast<float>(0x7f800000U); }

MOESAIC_INLINE float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

MOESAIC_INLINE uint16_t to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#ifdef __CUDACC__
MOESAIC_INLINE float from_fp16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
MOESAIC_INLINE uint16_t to_fp16(float value) { return __half_as_ushort(__float2half_rn(value)); }
#else
#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
MOESAIC_INLINE float from_fp16(uint16_t bits) {
  Half value;
  memcpy(&value, &bits, sizeof(bits));
  return static_cast<float>(value);
}
MOESAIC_INLINE uint16_t to_fp16(float value) {
  const auto half = static_cast<Half>(value);
  return bit_cast<uint16_t>(half);
}
#endif

// `dtype` is fp32, bf16 or fp16.
MOESAIC_INLINE float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kBFloat16 ? from_bf16(bits) : from_fp16(bits);
}

MOESAIC_INLINE void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::kBFloat16 ? to_bf16(value) : to_fp16(value);
  }
}

// `dtype` is int32 or int64.
MOESAIC_INLINE int64_t load_int(const void* data, DType dtype, int64_t index) {
  return dtype == DType::kInt32 ? static_cast<const int32_t*>(data)[index] : static_cast<const int64_t*>(data)[index];
}

}  // namespace moesaic
