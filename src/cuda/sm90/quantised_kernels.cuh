// The tiles that quantised weights are compiled for.
#pragma once

#include "cuda/sm90/decoded_weights.cuh"
#include "cuda/sm90/fp8_weights.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/kernels.h"

namespace moesaic::cuda::sm90 {

template <class Element, Format kFormat>
const Kernel& kernel_of_format(TileSize size) {
  constexpr bool kFp8 = kFormat == Format::kFp8;
  constexpr auto kernel = []<class Tile>(Tile /*tile*/) {
    if constexpr (kFp8) {
      return kernel_for<Fp8Weights<Element, Tile>>();
    } else {
      return kernel_for<DecodedWeights<Element, kFormat, Tile>>();
    }
  };
  // With more tokens or widths to decode for, ptxas lacks registers and serialises wgmma.
  using Large =
      std::conditional_t<kFp8, TileShape<2, 2, 128, 128>, TileShape<2, 2, 128, 512 / Codec<kFormat>::kBits, 32>>;
  static constexpr Kernel kKernels[] = {kernel(TileShape<2, 1, 32, 128>{}), kernel(TileShape<2, 2, 32, 128>{}),
                                        kernel(Large{})};
  return kKernels[static_cast<int>(size)];
}

template <class Element>
const Kernel& quantised_kernel(TileSize size, Format format) {
  return *with_codec(format, [size](auto codec) { return &kernel_of_format<Element, decltype(codec)::kFormat>(size); });
}

}  // namespace moesaic::cuda::sm90
