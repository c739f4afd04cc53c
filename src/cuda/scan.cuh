// Prefix sums over a block, for lists of any length.
#pragma once

#include <cub/block/block_scan.cuh>

namespace moesaic::cuda {

// Calls visit(i, the sum of the sizes before i, size_of(i)) for each i below `count`, in thread i % kThreads, and
// returns the total to every thread. The whole block calls it, once in a kernel; it ends with a barrier.
template <int kThreads, class SizeOf, class Visit>
__device__ __forceinline__ auto scan_sizes(int count, SizeOf size_of, Visit visit) {
  using Size = decltype(size_of(0));
  using Scan = cub::BlockScan<Size, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Size total = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kThreads) {
    const int i = first + static_cast<int>(threadIdx.x);
    const Size size = i < count ? size_of(i) : 0;
    Size before;
    Size sum;
    Scan(storage).ExclusiveSum(size, before, sum);
    if (i < count) visit(i, total + before, size);
    total += sum;
    __syncthreads();
  }
  return total;
}

}  // namespace moesaic::cuda
