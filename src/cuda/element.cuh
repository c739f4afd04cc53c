// Element types, vectors of them, and the step from a run-time dtype to a type.
#pragma once

#include <type_traits>

#include "core/matrix.h"

namespace moesaic::cuda {

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;

inline constexpr int kVectorBytes = 16;

template <class Element>
inline constexpr int kVectorSize = kVectorBytes / sizeof(Element);

template <class Element>
inline constexpr DType kDTypeOf = std::is_same_v<Element, float>    ? DType::kFloat32
                                  : std::is_same_v<Element, __half> ? DType::kFloat16
                                                                    : DType::kBFloat16;

// Calls `function` with a value of the type that `dtype` names: fp32, bf16 or fp16.
template <class Function>
void with_element(DType dtype, Function&& function) {
  if (dtype == DType::kFloat32) {
    function(float{});
  } else if (dtype == DType::kBFloat16) {
    function(__nv_bfloat16{});
  } else {
    function(__half{});
  }
}

// Rounds two floats to a 16-bit Element each; `low` comes first in memory.
template <class Element>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// The same, for arithmetic on both at once.
template <class Element>
__device__ __forceinline__ Pair<Element> round_pair(float low, float high) {
  return bit_cast<Pair<Element>>(pack_pair<Element>(low, high));
}

template <class Element>
__device__ __forceinline__ float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<Element, __half>) {
    return {from_fp16(bits), from_fp16(bits >> 16)};
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  }
}

template <class Element>
__device__ __forceinline__ uint4 pack(const float (&v)[kVectorSize<Element>]) {
  if constexpr (std::is_same_v<Element, float>) {
    return {__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3])};
  } else {
    return {pack_pair<Element>(v[0], v[1]), pack_pair<Element>(v[2], v[3]), pack_pair<Element>(v[4], v[5]),
            pack_pair<Element>(v[6], v[7])};
  }
}

template <class Element>
__device__ __forceinline__ void unpack(uint4 vector, float (&values)[kVectorSize<Element>]) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<Element, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<Element>(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

// Writes the first `count` values to a row from `column` on: as one vector if they are all and lie so, else one by one.
template <class Element>
__device__ __forceinline__ void store_run(const Matrix& out, int64_t row, int64_t column,
                                          const float (&values)[kVectorSize<Element>], int count) {
  Element* first = out.row<Element>(row) + column * out.column_stride;
  if (count >= kVectorSize<Element> && out.column_stride == 1 &&
      reinterpret_cast<uintptr_t>(first) % kVectorBytes == 0) {
    __stcg(reinterpret_cast<uint4*>(first), pack<Element>(values));
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorSize<Element>; ++i, first += out.column_stride) {
    if (i < count) *first = static_cast<Element>(values[i]);
  }
}

// Reads floats that start at a multiple of 16 bytes.
template <int kCount>
__device__ __forceinline__ void load_floats(const float* source, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 quad = *reinterpret_cast<const float4*>(source + i);
    values[i] = quad.x;
    values[i + 1] = quad.y;
    values[i + 2] = quad.z;
    values[i + 3] = quad.w;
  }
}

// Parts two runs in which gate and up values alternate.
template <int kCount>
__device__ __forceinline__ void deinterleave(float (&first)[kCount], float (&second)[kCount]) {
  float both[2 * kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    both[i] = first[i];
    both[kCount + i] = second[i];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    first[i] = both[2 * i];
    second[i] = both[2 * i + 1];
  }
}

template <int kCount>
__device__ __forceinline__ void interleave(float (&first)[kCount], float (&second)[kCount]) {
  float both[2 * kCount];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) both[i] = i % 2 == 0 ? first[i / 2] : second[i / 2];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    first[i] = both[i];
    second[i] = both[kCount + i];
  }
}

// Up to kCount floats of a matrix row, of any dtype, in runs of four that start `spacing` apart. The constructor only
// starts the loads, so several batches can be in flight together, which a loop over Matrix::at() does not allow. Those
// past `count` are zero. `whole_runs` promises that each run is whole, contiguous and aligned.
template <int kCount>
class FloatBatch {
 public:
  static constexpr int kRun = 4;

  __device__ __forceinline__ FloatBatch(const Matrix& matrix, int64_t row, int64_t column, int count,
                                        int spacing = kRun, bool whole_runs = false)
      : dtype_(matrix.dtype) {
    const auto load = [&](const auto* data) {
      if (kCount % kRun == 0 && whole_runs) return load_runs(data + row * matrix.row_stride + column, spacing, count);
      const auto* source = data + matrix.index(row, column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        bits_[i] = i < count ? *source : 0;
        source += i % kRun == kRun - 1 ? (spacing - kRun + 1) * matrix.column_stride : matrix.column_stride;
      }
    };
    dtype_ == DType::kFloat32 ? load(static_cast<const uint32_t*>(matrix.data))
                              : load(static_cast<const uint16_t*>(matrix.data));
  }

  __device__ __forceinline__ void get(float (&values)[kCount]) const {
    if (dtype_ == DType::kFloat16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = from_fp16(bits_[i]);
    } else {
      const uint32_t shift = dtype_ == DType::kFloat32 ? 1 : 0x10000;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __uint_as_float(bits_[i] * shift);
    }
  }

 private:
  template <class Word>
  __device__ __forceinline__ void load_runs(const Word* source, int spacing, int count) {
    using Run = std::conditional_t<sizeof(Word) == 4, uint4, ushort4>;
#pragma unroll
    for (int i = 0; i + kRun <= kCount; i += kRun, source += spacing) {
      const Run run = i < count ? *reinterpret_cast<const Run*>(source) : Run{};
      bits_[i] = run.x;
      bits_[i + 1] = run.y;
      bits_[i + 2] = run.z;
      bits_[i + 3] = run.w;
    }
  }

  DType dtype_;
  uint32_t bits_[kCount];
};

}  // namespace moesaic::cuda
