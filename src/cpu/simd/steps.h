// This instruction set's entries of cpu::Kernels.
#pragma once

#include "cpu/kernels.h"

namespace moesaic::cpu::MOESAIC_ISA {

void route(Run& run, const Route& step);
void gemm(Run& run, const Gemm& step);
void weigh(const Spread& step);
void combine(const Combine& step);
void activate(const Activate& step);

void weight_gradient(Run& run, const WeightGradient& step);
void bias_gradient(const BiasGradient& step);
void activate_backward(const ActivateBackward& step);
void slot_dots(const SlotDots& step);
void route_backward(const RouteBackward& step);

}  // namespace moesaic::cpu::MOESAIC_ISA
