// Warpgroup multiplies on operands that TMA's 128-byte swizzle has laid out.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/sm90/job.h"
#include "cuda/sm90/ring.cuh"

namespace moesaic::cuda::sm90 {

using Major = cute::SM90::GMMA::Major;

inline constexpr int kMmaDepth = 16;
inline constexpr int kLineBytes = 128;  // one row of the swizzle
inline constexpr int kLineSize = 64;    // in 16-bit elements

// Describes lines that follow each other from `tile` on, which is aligned to 1024 bytes. Adding n moves it by
// 16 * n bytes. `strip_bytes` leads to the next 64 columns of an operand that is wider than that and not K-major.
__device__ __forceinline__ uint64_t describe(const void* tile, uint32_t strip_bytes = 0) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightLines = uint64_t{8 * kLineBytes / 16} << 32;
  return kSwizzle128 | kEightLines | (strip_bytes / 16) << 16 | shared_address(tile) / 16;
}

// The shared address that a descriptor starts at.
__device__ __forceinline__ unsigned described_address(uint64_t descriptor) { return (descriptor & 0x3fff) * 16; }

// What moves a descriptor on by one multiply.
template <Major kMajor>
inline constexpr int kDescriptorStep = (kMajor == Major::K ? kMmaDepth * 2 : kMmaDepth * kLineBytes) / 16;

// What moves a descriptor on to multiply `k` of a stage that has `rows` rows, four multiplies to a line.
template <Major kMajor>
__device__ constexpr int descriptor_offset(unsigned k, int rows) {
  return k / 4 * rows * kLineBytes / 16 + k % 4 * kDescriptorStep<kMajor>;
}

template <class Element>
using CuteElement =
    std::conditional_t<sizeof(Element) == 1, cute::float_e4m3_t,
                       std::conditional_t<std::is_same_v<Element, __half>, cute::half_t, cute::bfloat16_t>>;

__device__ __forceinline__ auto scale_out(bool accumulate) {
  return accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero;
}

// sums[64 x kWidth] = a * b, plus their old value if `accumulate`. Each thread holds kWidth / 2 of them. One multiply
// is 32 bytes deep.
template <class Element, int kWidth, Major kMajorA = Major::K, Major kMajorB = Major::K>
struct Wgmma {
  using Shape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::Int<32 / sizeof(Element)>>;
  using Operand = CuteElement<Element>;
  using Fragment = uint32_t[4];

  // `a` is a descriptor, or this thread's Fragment of the operand.
  template <class A>
  static __device__ __forceinline__ void run(float* sums, const A& a, uint64_t b, bool accumulate = true) {
    run(sums, a, b, accumulate, std::make_index_sequence<kWidth / 2>());
  }

 private:
  template <size_t... kIndex>
  static __device__ __forceinline__ void run(float* sums, uint64_t a, uint64_t b, bool accumulate,
                                             std::index_sequence<kIndex...> /*unused*/) {
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<Operand, Operand, float, Shape, kMajorA, kMajorB>());
    Op::fma(a, b, sums[kIndex]..., scale_out(accumulate));
  }
  template <size_t... kIndex>
  static __device__ __forceinline__ void run(float* sums, const Fragment& a, uint64_t b, bool accumulate,
                                             std::index_sequence<kIndex...> /*unused*/) {
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Operand, Operand, float, Shape, Major::K, kMajorB>());
    Op::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]..., scale_out(accumulate));
  }
};

// Keeps the compiler from moving reads of these sums above the wait for their multiplies.
template <int kCount>
__device__ __forceinline__ void fence_sums(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

}  // namespace moesaic::cuda::sm90
