// Launching kernels, and what is known of the device.
//
// From sm_90 on, a kernel may start while the one before it in the stream is still running. Every
// kernel therefore calls await_previous_kernel() before it touches global memory.
#pragma once

#include <cuda_runtime.h>

#include "core/run.h"

namespace moesaic::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

// Throws std::runtime_error for anything but success.
void check(cudaError_t status, const char* what);

struct DeviceFacts {
  int capability = 0;  // 90 for sm_90; 0 if there is no such device or no driver
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block can have
};
const DeviceFacts& device_facts(int device);

struct Grid {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
  unsigned cluster_height = 1;  // in blocks; more needs sm_90
};

// A grid with a block for every `per_block` items. Throws if one launch cannot have that many.
dim3 blocks_for(int64_t items, int64_t per_block = 1);

void launch_kernel(const Run& run, const void* kernel, const Grid& grid, void** arguments);

// Does nothing in a dry run or for an empty grid.
template <class... Parameters>
void launch(const Run& run, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_kernel(run, reinterpret_cast<const void*>(kernel), grid, const_cast<void**>(pointers));
}

// Waits until all earlier work in the stream is done and visible, and lets the next kernel start.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace moesaic::cuda
