// Which stores finish a tile, for both epilogues.
//
// Few warps run an epilogue, mostly while the tensor cores wait, and instructions that miss their cache cost more than
// those that run. So the two usual cases, plain sums and SwiGLU, each get a copy without options.
#pragma once

#include <type_traits>

#include "cuda/sm90/job.h"

namespace moesaic::cuda::sm90 {

// store_rows(activates, matrix) makes one output of each row of the tile, and store_gated(has_options) one of each
// pair. The flags are std::bool_constant.
template <class StoreRows, class StoreGated>
__device__ __forceinline__ void choose_stores(const Pass& pass, StoreRows store_rows, StoreGated store_gated) {
  const Gemm& gemm = pass.gemm;
  const bool activated = gemm.activated;
  if (!activated || gemm.preactivations) store_rows(std::false_type{}, activated ? gemm.preactivations : gemm.out);
  if (pass.is_swiglu) [[likely]] {
    store_gated(std::false_type{});
  } else if (activated) [[unlikely]] {
    gemm.activation.gated ? store_gated(std::true_type{}) : store_rows(std::true_type{}, gemm.out);
  }
}

}  // namespace moesaic::cuda::sm90
