// A warp's multiply on the tensor cores, and the load that lays out its operands.
#pragma once

#include "cuda/element.cuh"

namespace moesaic::cuda {

// d += a * b, for a piece of 16 x 8 that is 16 deep.
template <class Element>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MOESAIC_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    MOESAIC_MMA("f16");
  } else {
    MOESAIC_MMA("bf16");
  }
#undef MOESAIC_MMA
}

// Loads four matrices of 8 x 8 16-bit values. Lane 8 * i + j gives the shared address of row j of matrix i, and lane
// 4 * j + k gets word k of row j of each.
template <bool kTransposes = false>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], unsigned row) {
#define MOESAIC_LOAD(option)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                             \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTransposes) {
    MOESAIC_LOAD(".trans");
  } else {
    MOESAIC_LOAD("");
  }
#undef MOESAIC_LOAD
}

}  // namespace moesaic::cuda
