// Every block checks and sums all the groups for itself. The first writes the offsets, and all share the rows to fill.
#include <algorithm>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/portable.h"
#include "cuda/scan.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

template <class Element>
__device__ __forceinline__ void fill_row(const Matrix& out, int64_t row, float value) {
  const int64_t lane = threadIdx.x % kWarpSize;
  if (out.has_vectors_of(kVectorBytes)) {
    float values[kVectorSize<Element>];
    for (float& copy : values) copy = value;
    auto* vectors = reinterpret_cast<uint4*>(out.row<Element>(row));
    for (int64_t i = lane; i < out.columns / kVectorSize<Element>; i += kWarpSize) vectors[i] = pack<Element>(values);
  } else {
    for (int64_t column = lane; column < out.columns; column += kWarpSize) out.set(row, column, value);
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads) delimit_kernel(const __grid_constant__ Delimit step) {
  const int groups = static_cast<int>(step.sizes.columns);
  const int64_t rows = step.out.rows;
  const bool writes_offsets = blockIdx.x == 0;
  await_previous_kernel();
  // A bad group counts as one that is too long, which the total then shows.
  const auto size_of = [&](int group) {
    const int64_t end = step.sizes.int_at(0, group);
    const int64_t begin = step.ends && group > 0 ? step.sizes.int_at(0, group - 1) : 0;
    return begin < 0 || end < begin || end > rows ? rows + 1 : end - begin;
  };
  const int64_t total = scan_sizes<kThreads>(groups, size_of, [&](int group, int64_t begin, int64_t) {
    if (writes_offsets) step.offsets[group] = static_cast<int32_t>(begin);
  });
  const bool fits = total <= rows;
  const int64_t used = fits ? total : 0;
  if (writes_offsets) {
    for (int group = (fits ? groups : 0) + static_cast<int>(threadIdx.x); group <= groups; group += kThreads) {
      step.offsets[group] = static_cast<int32_t>(used);
    }
  }
  for (int64_t row = used + blockIdx.x * kWarps + threadIdx.x / kWarpSize; row < rows; row += gridDim.x * kWarps) {
    fill_row<Element>(step.out, row, fits ? 0.F : quiet_nan());
  }
}

}  // namespace

void Portable::delimit(Run& run, const Delimit& step) const {
  const int64_t blocks = std::min<int64_t>(step.out.rows / kWarps + 1, device_facts(run.device()).multiprocessors);
  with_element(step.out.dtype, [&]<class Element>(Element) {
    launch(run, delimit_kernel<Element>, {blocks_for(blocks), kThreads}, step);
  });
}

}  // namespace moesaic::cuda
