#include "cpu/simd/steps.h"

namespace moesaic::cpu::MOESAIC_ISA {

extern const Kernels kKernels = {
    .route = route,
    .gemm = gemm,
    .weigh = weigh,
    .combine = combine,
    .activate = activate,
    .weight_gradient = weight_gradient,
    .bias_gradient = bias_gradient,
    .activate_backward = activate_backward,
    .slot_dots = slot_dots,
    .route_backward = route_backward,
};

}  // namespace moesaic::cpu::MOESAIC_ISA
