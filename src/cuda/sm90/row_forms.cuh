// The forms that token rows take on their way to quantised weights.
//
//   kFp8    e4m3 codes, with one fp32 scale for each 128 inputs of a token.
//   kDealt  16-bit values, every 32 dealt round into four vectors: input 4p + j lies at place p of vector j. The eight
//           weights that wgmma wants from one thread are then neighbours in memory, and are decoded together.
//
// A few rows are converted as they are loaded, and many rows once beforehand. The same functions do both, so the place
// does not change the bits.
#pragma once

#include <cuda_fp8.h>

#include "core/math.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/job.h"

namespace moesaic::cuda::sm90 {

inline constexpr int kFp8Group = 128;
inline constexpr int kFp8Lanes = kFp8Group / 8;
inline constexpr int kDealtGroup = 32;

template <int kVectors>
struct Fp8Vectors {
  uint2 codes[kVectors];
  float scale;
};

// Neighbouring lanes quantise one group, of which each has any kVectors. A NaN or an infinity makes the scale one too.
template <class Element, int kVectors>
__device__ __forceinline__ Fp8Vectors<kVectors> quantise_fp8(const uint4 (&vectors)[kVectors]) {
  constexpr float kLargestCode = 448;
  constexpr uint32_t kMagnitudes = 0x7fff7fffU;
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint32_t own = __vmaxu2(__vmaxu2(vectors[i].x & kMagnitudes, vectors[i].y & kMagnitudes),
                                  __vmaxu2(vectors[i].z & kMagnitudes, vectors[i].w & kMagnitudes));
    largest = i == 0 ? own : __vmaxu2(largest, own);
  }
  largest = max(largest & 0xffffU, largest >> 16);
#pragma unroll
  for (int distance = 1; distance < kFp8Lanes / kVectors; distance *= 2)
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  Fp8Vectors<kVectors> result;
  result.scale = Math<float>::at_least(unpack_pair<Element>(largest).x, 0x1p-100F) * (1 / kLargestCode);
  const float inverse = Math<float>::reciprocal(result.scale);
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    float v[8];
    unpack<Element>(vectors[vector], v);
    const auto four = [&](int i) {
      return __nv_fp8x4_e4m3(float4{v[i] * inverse, v[i + 1] * inverse, v[i + 2] * inverse, v[i + 3] * inverse}).__x;
    };
    result.codes[vector] = {four(0), four(4)};
  }
  return result;
}

// What a vector gives to dealt vector j: its inputs j and j + 4.
__device__ __forceinline__ uint32_t dealt_pair(const uint4& vector, int j) {
  return __byte_perm(j < 2 ? vector.x : vector.y, j < 2 ? vector.z : vector.w, j % 2 == 0 ? 0x5410 : 0x7632);
}

// Every four lanes deal 32 inputs, of which each brings one vector and takes one away.
__device__ __forceinline__ uint4 deal(uint4 vector) {
  uint32_t words[] = {dealt_pair(vector, 0), dealt_pair(vector, 1), dealt_pair(vector, 2), dealt_pair(vector, 3)};
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {  // word j of lane q changes places with word q of lane j
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if ((j & distance) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[j] : words[j + distance], distance);
      words[j] = upper ? received : words[j];
      words[j + distance] = upper ? words[j + distance] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// One vector of a row in another form. Each half of a warp makes those of 128 columns, which are zeros past the row's
// end.
template <class Element, RowForm kForm>
class Converted {
 public:
  Converted() = default;
  __device__ __forceinline__ Converted(uint4 vector) {
    if constexpr (kForm == RowForm::kDealt) {
      result_ = deal(vector);
    } else {
      result_ = quantise_fp8<Element, 1>({vector});
    }
  }

  __device__ __forceinline__ void store(const Matrix& out, const Matrix& scales, int64_t row, unsigned column) const {
    if constexpr (kForm == RowForm::kDealt) {
      *reinterpret_cast<uint4*>(out.row<Element>(row) + column) = result_;
    } else {
      *reinterpret_cast<uint2*>(out.row<uint8_t>(row) + column) = result_.codes[0];
      if (column % kFp8Group == 0) scales.row<float>(row)[column / kFp8Group] = result_.scale;
    }
  }

 private:
  std::conditional_t<kForm == RowForm::kDealt, uint4, Fp8Vectors<1>> result_;
};

// Converts all of `in`, whose rows are whole vectors.
void convert_rows(const Run& run, RowForm form, const Matrix& in, const Matrix& out, const Matrix& scales);

}  // namespace moesaic::cuda::sm90
