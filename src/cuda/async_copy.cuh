// Loads from global memory that pass through no register.
#pragma once

#include "cuda/element.cuh"

namespace moesaic::cuda {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// L2 is coherent, so this is safe while an earlier kernel may still be writing.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts to copy kBytes aligned bytes, 8 or 16, or else zeros.
template <int kBytes = kVectorBytes>
__device__ __forceinline__ void copy_async(unsigned shared, const void* global, bool exists) {
#define MOESAIC_COPY(cache)                                                      \
  asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %2, 0; cp.async." cache \
               ".shared.global.L2::128B [%0], "                                  \
               "[%1], %3, absent; }" ::"r"(shared),                              \
               "l"(global), "r"(static_cast<int>(exists)), "n"(kBytes)           \
               : "memory")
  if constexpr (kBytes == kVectorBytes) {
    MOESAIC_COPY("cg");
  } else {
    MOESAIC_COPY("ca");
  }
#undef MOESAIC_COPY
}

}  // namespace moesaic::cuda
