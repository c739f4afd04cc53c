#include "cuda/sm90/plain_kernels.cuh"

namespace moesaic::cuda::sm90 {

template const Kernel& plain_kernel<__nv_bfloat16>(TileSize, bool);

}  // namespace moesaic::cuda::sm90
