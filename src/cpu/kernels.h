// The steps that simd/ provides, once for each instruction set.
//
// The linker keeps one copy of an inline function, whichever instruction set it was compiled for. So
// simd/ defines everything inside its set's namespace, and uses from outside only what is always
// inlined or never inlined. That is why it does not see the definition of Run.
#pragma once

#include "core/backward_steps.h"

namespace moesaic {
class Run;
}

namespace moesaic::cpu {

// Ids and maps have been checked by now, so no kernel throws once it has taken its scratch memory.
struct Kernels {
  void (*route)(Run& run, const Route& step);
  void (*gemm)(Run& run, const Gemm& step);
  void (*weigh)(const Spread& step);  // a Spread with factors, less its zero rows
  void (*combine)(const Combine& step);
  void (*activate)(const Activate& step);

  void (*weight_gradient)(Run& run, const WeightGradient& step);
  void (*bias_gradient)(const BiasGradient& step);
  void (*activate_backward)(const ActivateBackward& step);
  void (*slot_dots)(const SlotDots& step);
  void (*route_backward)(const RouteBackward& step);
};

}  // namespace moesaic::cpu
