// The back end for every GPU from sm_80 on, and for any sizes and strides.
#pragma once

#include "core/backend.h"

namespace moesaic::cuda {

class Portable : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "portable"; }
  [[nodiscard]] bool runs_on(int device) const override;
  [[nodiscard]] int switch_device(int device) const override;

  void logits(Run& run, const Logits& step) const override;
  void route(Run& run, const Route& step) const override;
  void sort(Run& run, const Sort& step) const override;
  void spread(Run& run, const Spread& step) const override;
  void combine(Run& run, const Combine& step) const override;
  void activate(Run& run, const Activate& step) const override;
  void delimit(Run& run, const Delimit& step) const override;
  void gemm(Run& run, const Gemm& step) const override;

  void weight_gradient(Run& run, const WeightGradient& step) const override;
  void bias_gradient(Run& run, const BiasGradient& step) const override;
  void activate_backward(Run& run, const ActivateBackward& step) const override;
  void slot_dots(Run& run, const SlotDots& step) const override;
  void route_backward(Run& run, const RouteBackward& step) const override;
  void address(Run& run, const Address& step) const override;
  void pack(Run& run, const Pack& step) const override;
};

}  // namespace moesaic::cuda
