#include "cuda/sm90/quantised_kernels.cuh"

namespace moesaic::cuda::sm90 {

template const Kernel& quantised_kernel<__nv_bfloat16>(TileSize, Format);

}  // namespace moesaic::cuda::sm90
