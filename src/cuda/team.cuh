// Neighbouring lanes of a warp that work on one row. This is the Team of core/routing_backward.h.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"

namespace moesaic::cuda {

// kLanes is a power of two.
template <int kLanes, class Pieces = ElementPieces>
struct Team {
  static constexpr int kThreads = 128;
  static constexpr int kPerBlock = kThreads / kLanes;

  static Grid grid(int64_t teams) { return {blocks_for(teams, kPerBlock), kThreads}; }

  [[nodiscard]] __device__ __forceinline__ int64_t index() const {
    return int64_t{blockIdx.x} * kPerBlock + threadIdx.x / kLanes;
  }
  [[nodiscard]] __device__ __forceinline__ int rank() const { return static_cast<int>(threadIdx.x % kLanes); }
  [[nodiscard]] __device__ __forceinline__ int size() const { return kLanes; }
  __device__ __forceinline__ void sync() const { __syncwarp(mask()); }

  [[nodiscard]] __device__ __forceinline__ float sum(float value) const {
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2) value += __shfl_xor_sync(mask(), value, lanes);
    return value;
  }
  [[nodiscard]] __device__ __forceinline__ float max(float value) const {
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2) value = fmaxf(value, __shfl_xor_sync(mask(), value, lanes));
    return value;
  }

  [[nodiscard]] __device__ __forceinline__ float dot(const Matrix& a, int64_t i, const Matrix& b, int64_t j) const {
    float total = 0;
#pragma unroll 4
    for (int64_t piece = rank(); piece < a.columns / Pieces::kSize; piece += kLanes) {
      float left[Pieces::kSize];
      float right[Pieces::kSize];
      Pieces::load(a, i, piece, left);
      Pieces::load(b, j, piece, right);
#pragma unroll
      for (int n = 0; n < Pieces::kSize; ++n) total = fmaf(left[n], right[n], total);
    }
    return sum(total);
  }

 private:
  static __device__ __forceinline__ unsigned mask() {
    return kAllLanes >> (kWarpSize - kLanes) << threadIdx.x % kWarpSize / kLanes * kLanes;
  }
};

}  // namespace moesaic::cuda
