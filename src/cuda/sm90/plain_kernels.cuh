// The tiles that bf16 and fp16 weights are compiled for.
#pragma once

#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/plain_weights.cuh"

namespace moesaic::cuda::sm90 {

template <class Element>
const Kernel& plain_kernel(TileSize size, bool transposed) {
  using Small = TileShape<1, 1, 32, 128>;
  using Medium = TileShape<2, 1, 128, 64>;
  using TransposedMedium = TileShape<1, 2, 64, 64>;
  using Large = TileShape<2, 2, 160, 64>;
  static constexpr Kernel kKernels[][2] = {
      {kernel_for<PlainWeights<Element, Major::K, Small>>(),
       kernel_for<PlainWeights<Element, Major::MN, TransposedMedium>>()},
      {kernel_for<PlainWeights<Element, Major::K, Medium>>(),
       kernel_for<PlainWeights<Element, Major::MN, TransposedMedium>>()},
      {kernel_for<PlainWeights<Element, Major::K, Large>>(), kernel_for<PlainWeights<Element, Major::MN, Large>>()}};
  return kKernels[static_cast<int>(size)][transposed];
}

}  // namespace moesaic::cuda::sm90
