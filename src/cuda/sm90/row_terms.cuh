// What applies to a whole row of a tile: the bias, a scale that spans the row, and the global scale.
#pragma once

#include "core/formats.h"
#include "cuda/sm90/queue.cuh"
#include "cuda/sm90/tile.cuh"

namespace moesaic::cuda::sm90 {

__device__ __forceinline__ const char* address_of(const void* data, DType dtype, int64_t index) {
  return static_cast<const char*>(data) + index * element_size(dtype);
}

// Starts to load a float of any dtype, without waiting for it. widen_float() finishes the job.
__device__ __forceinline__ uint32_t load_bits(const void* data, DType dtype, int64_t index) {
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred one, two, four; setp.eq.s32 one, %2, 1; setp.eq.s32 two, %2, 2; setp.eq.s32 four, %2, 4;"
      "  @one ld.global.u8 %0, [%1]; @two ld.global.u16 %0, [%1]; @four ld.global.u32 %0, [%1]; }"
      : "+r"(bits)
      : "l"(address_of(data, dtype, index)), "r"(element_size(dtype)));
  return bits;
}

// The same two steps for the scale of a block in a row of `weights.scales`. Past the last block it is the last one's,
// and it is 1 if RowTerms applies it.
__device__ __forceinline__ uint32_t load_block_scale(const WeightStack& weights, const void* row, int block) {
  const Matrix& scales = weights.scales.first;
  return load_bits(row, scales.dtype, min(block, static_cast<int>(scales.columns) - 1));
}

__device__ __forceinline__ float widened_block_scale(const WeightStack& weights, uint32_t bits) {
  return scales_whole_rows(weights) ? 1.F : widen_float(bits, weights.scales.first.dtype);
}

// Made by each math thread before a tile's multiplies, during which the loads arrive. A lane loads for one row.
template <class Weights>
class RowTerms {
 public:
  using Tile = typename Weights::Tile;

  // A result is fmaf(sum, factor, addend).
  struct alignas(8) Terms {
    float factor = Weights::kSumFactor;
    float addend = -0.F;
  };

  // Whether any row's Terms can differ from the default.
  static __device__ __forceinline__ bool exist(const Pass& pass) {
    const WeightStack& weights = pass.gemm.weights;
    return pass.gemm.bias || (kQuantised && (scales_whole_rows(weights) || weights.global_scales));
  }

  // A warp's lanes have the 16 rows of its first slab, and then those of its last.
  static __device__ __forceinline__ int row_of_lane(unsigned thread) {
    return (Tile::row_of(thread, thread / 16 % Tile::kSlabs) & ~15) + thread % 16;
  }
  static __device__ __forceinline__ int output_of_lane(const Pass& pass, const Work& work, unsigned thread) {
    return max(Tile::output_of(pass, work.block, row_of_lane(thread)), 0);
  }

  __device__ __forceinline__ RowTerms(const Pass& pass, const Work& work, unsigned thread) {
    const Matrix& bias = pass.gemm.bias;
    const WeightStack& weights = pass.gemm.weights;
    if (!exist(pass)) return;
    const int output = output_of_lane(pass, work, thread);
    if (bias) bias_ = load_bits(bias.data, bias.dtype, bias.index(work.expert, output));
    if constexpr (kQuantised) {
      const RowScales row = row_scales(weights, work.expert, output);
      if (scales_whole_rows(weights)) scale_ = load_bits(row.scales, row.dtype, 0);
      global_ = row.global;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Terms of_lane(const Pass& pass) const {
    const WeightStack& weights = pass.gemm.weights;
    const float scale =
        kQuantised && scales_whole_rows(weights) ? widen_float(scale_, weights.scales.first.dtype) : 1.F;
    return {scale * global_ * Weights::kSumFactor, pass.gemm.bias ? widen_float(bias_, pass.gemm.bias.dtype) : -0.F};
  }

  // One warp starts what the math threads will load on its way to L2, as it begins on the tile's token rows.
  static __device__ __forceinline__ void prefetch(const Pass& pass, const Work& work) {
    const Matrix& bias = pass.gemm.bias;
    const WeightStack& weights = pass.gemm.weights;
    const bool reads_scales = kQuantised && (Weights::kFormat == Format::kFp8 || scales_whole_rows(weights));
    if (!bias && !reads_scales) return;
    const int output = max(Tile::output_of(pass, work.block, lane() * 8), 0);
    if (bias) prefetch_to_l2(address_of(bias.data, bias.dtype, bias.index(work.expert, output)));
    if (!reads_scales) return;
    const auto* scales = static_cast<const char*>(row_scales(weights, work.expert, output).scales);
    const int bytes = static_cast<int>(weights.scales.first.columns) * element_size(weights.scales.first.dtype);
#pragma unroll 1
    for (int byte = 0; byte < bytes + 63; byte += 64) prefetch_to_l2(scales + min(byte, bytes - 1));
  }

 private:
  static constexpr bool kQuantised = Weights::kFormat != Format::kPlain;

  uint32_t bias_ = 0;
  uint32_t scale_ = 0;
  float global_ = 1;
};

}  // namespace moesaic::cuda::sm90
