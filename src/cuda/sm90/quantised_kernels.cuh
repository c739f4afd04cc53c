// The tiles that quantised weights are compiled for.
#pragma once

#include "cuda/sm90/decoded_weights.cuh"
#include "cuda/sm90/fp8_weights.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/swapped_fp8_weights.cuh"

namespace moesaic::cuda::sm90 {

template <class Element, Format kFormat>
const Kernel& kernel_of_format(TileSize size) {
  if constexpr (kFormat == Format::kFp8) {
    static constexpr Kernel kKernels[] = {kernel_for<Fp8Weights<Element, TileShape<2, 1, 32, 128>>>(),
                                          kernel_for<Fp8Weights<Element, TileShape<2, 2, 32, 128>>>(),
                                          kernel_for<SwappedFp8Weights<Element>>()};
    return kKernels[static_cast<int>(size)];
  } else {
    // With more tokens or widths to decode for, ptxas lacks registers and serialises wgmma.
    using Large = TileShape<2, 2, 128, 512 / Codec<kFormat>::kBits, 32>;
    using Medium = TileShape<2, 2, 32, 128, 16, Codec<kFormat>::kBits == 4>;  // INT8 waits for memory either way
    static constexpr Kernel kKernels[] = {kernel_for<DecodedWeights<Element, kFormat, TileShape<2, 1, 32, 128, 8>>>(),
                                          kernel_for<DecodedWeights<Element, kFormat, Medium>>(),
                                          kernel_for<DecodedWeights<Element, kFormat, Large>>()};
    return kKernels[static_cast<int>(size)];
  }
}

template <class Element>
const Kernel& quantised_kernel(TileSize size, Format format) {
  return *with_codec(format, [size](auto codec) { return &kernel_of_format<Element, decltype(codec)::kFormat>(size); });
}

}  // namespace moesaic::cuda::sm90
