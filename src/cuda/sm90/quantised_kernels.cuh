// The tiles that quantised weights are compiled for.
#pragma once

#include "cuda/sm90/decoded_weights.cuh"
#include "cuda/sm90/fp8_weights.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/kernels.h"

namespace moesaic::cuda::sm90 {

// Decoding needs both teams to keep up with memory, so there is no tile of 64 rows.
template <class Element, Format kFormat>
const Kernel& decoding_kernel(TileSize size) {
  using Large = TileShape<2, 2, 128, 512 / Codec<kFormat>::kBits, 32>;  // more widths make ptxas serialise wgmma
  static constexpr Kernel kMedium = kernel_for<DecodedWeights<Element, kFormat, TileShape<2, 1, 32, 128>>>();
  static constexpr Kernel kLarge = kernel_for<DecodedWeights<Element, kFormat, Large>>();
  return size == TileSize::kLarge ? kLarge : kMedium;
}

template <class Element>
const Kernel& quantised_kernel(TileSize size, Format format) {
  static constexpr Kernel kFp8Medium = kernel_for<Fp8Weights<Element, TileShape<2, 1, 32, 128>>>();
  static constexpr Kernel kFp8Large = kernel_for<Fp8Weights<Element, TileShape<2, 2, 128, 128>>>();
  switch (format) {
    case Format::kFp8: return size == TileSize::kLarge ? kFp8Large : kFp8Medium;
    case Format::kInt8: return decoding_kernel<Element, Format::kInt8>(size);
    case Format::kFp4: return decoding_kernel<Element, Format::kFp4>(size);
    default: return decoding_kernel<Element, Format::kInt4>(size);
  }
}

}  // namespace moesaic::cuda::sm90
