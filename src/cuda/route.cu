#include "cuda/portable.h"
#include "cuda/route.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kWarps = 4;

// One kernel for each size, since the small ones need far fewer registers.
template <int kKeys>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const __grid_constant__ Route step) {
  // The shuffle tells the compiler that the whole warp has one token, so its addresses go to uniform registers.
  const int64_t token = int64_t{blockIdx.x} * kWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int64_t first = token * (step.top_k + step.shared);
  await_previous_kernel();
  if (token < step.logits.rows) route_token_with<kKeys>(step, token, step.weights + first, step.ids + first);
}

}  // namespace

void Portable::route(Run& run, const Route& step) const {
  const int keys = keys_per_lane(step);
  const auto kernel = keys <= 4    ? route_kernel<4>
                      : keys <= 8  ? route_kernel<8>
                      : keys <= 16 ? route_kernel<16>
                                   : route_kernel<32>;
  launch(run, kernel, {blocks_for(step.logits.rows, kWarps), kWarps * kWarpSize}, step);
}

}  // namespace moesaic::cuda
