#include "cpu/simd/steps.h"

namespace moesaic::cpu::MOESAIC_ISA {

extern const Kernels kKernels = {
    .route = route,
    .gemm = gemm,
    .weigh = weigh,
    .combine = combine,
    .activate = activate,
};

}  // namespace moesaic::cpu::MOESAIC_ISA
