#include "cuda/sm90/plain_kernels.cuh"

namespace moesaic::cuda::sm90 {

template const Kernel& plain_kernel<__half>(TileSize, bool);

}  // namespace moesaic::cuda::sm90
