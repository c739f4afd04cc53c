// Token rows for the FP8 tensor cores: e4m3 codes, with one fp32 scale for each 128 inputs of a token.
//
// Rows are quantised from their 16-bit values by this one function, wherever that happens, so the place does not
// change the bits.
#pragma once

#include <cuda_fp8.h>

#include "core/math.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace moesaic::cuda::sm90 {

inline constexpr int kFp8Group = 128;
inline constexpr int kFp8Lanes = kFp8Group / 8;

struct Fp8Vector {
  uint2 codes;
  float scale;
};

// Each half of a warp quantises one group, a vector to a lane. A NaN or an infinity makes the scale one too.
template <class Element>
__device__ __forceinline__ Fp8Vector quantise_fp8(uint4 vector) {
  constexpr float kLargestCode = 448;
  constexpr uint32_t kMagnitudes = 0x7fff7fffU;
  uint32_t largest = __vmaxu2(__vmaxu2(vector.x & kMagnitudes, vector.y & kMagnitudes),
                              __vmaxu2(vector.z & kMagnitudes, vector.w & kMagnitudes));
  largest = max(largest & 0xffffU, largest >> 16);
#pragma unroll
  for (int distance = 1; distance < kFp8Lanes; distance *= 2)
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  const float scale = Math<float>::at_least(unpack_pair<Element>(largest).x, 0x1p-100F) * (1 / kLargestCode);
  const float inverse = Math<float>::reciprocal(scale);
  float v[8];
  unpack<Element>(vector, v);
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(float4{v[i] * inverse, v[i + 1] * inverse, v[i + 2] * inverse, v[i + 3] * inverse}).__x;
  };
  return {{four(0), four(4)}, scale};
}

// Each half of a warp stores one group of a row, if that row `exists`. Columns past the row's end count as zero.
template <class Element>
__device__ __forceinline__ void store_fp8(uint4 vector, const Matrix& codes, const Matrix& scales, int64_t row,
                                          int column, bool exists) {
  const bool inside = exists && column < codes.columns;
  const Fp8Vector result = quantise_fp8<Element>(inside ? vector : uint4{});
  if (!inside) return;
  *reinterpret_cast<uint2*>(codes.row<uint8_t>(row) + column) = result.codes;
  if (column % kFp8Group == 0) scales.row<float>(row)[column / kFp8Group] = result.scale;
}

// Quantises all of `in`, whose rows are whole vectors.
void quantise_rows(const Run& run, const Matrix& in, const Matrix& codes, const Matrix& scales);

}  // namespace moesaic::cuda::sm90
