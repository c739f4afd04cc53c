// What a back end provides.
#pragma once

#include <span>
#include <string_view>

#include "core/backward_steps.h"
#include "core/dispatch.h"
#include "core/run.h"

namespace moesaic {

// Every step takes any checked problem. In a dry run it takes its scratch memory and does no more.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual bool runs_on(int device) const = 0;
  // Makes `device` the calling thread's current one, and returns the one that was.
  [[nodiscard]] virtual int switch_device(int device) const { return device; }

  virtual void logits(Run& run, const Logits& step) const = 0;
  virtual void route(Run& run, const Route& step) const = 0;
  virtual void sort(Run& run, const Sort& step) const = 0;
  virtual void spread(Run& run, const Spread& step) const = 0;
  virtual void combine(Run& run, const Combine& step) const = 0;
  virtual void activate(Run& run, const Activate& step) const = 0;
  virtual void delimit(Run& run, const Delimit& step) const = 0;
  virtual void gemm(Run& run, const Gemm& step) const = 0;
  virtual void address(Run& run, const Address& step) const = 0;
  virtual void pack(Run& run, const Pack& step) const = 0;

  virtual void weight_gradient(Run& run, const WeightGradient& step) const = 0;
  virtual void bias_gradient(Run& run, const BiasGradient& step) const = 0;
  virtual void activate_backward(Run& run, const ActivateBackward& step) const = 0;
  virtual void slot_dots(Run& run, const SlotDots& step) const = 0;
  virtual void route_backward(Run& run, const RouteBackward& step) const = 0;

  // The two below are where a back end fuses steps. up.out is down.in, and nobody else reads it. It and down.out are
  // dense, and down.out is as wide as up.in and has at least its rows.
  virtual void project(Run& run, const Gemm& up, const Gemm& down) const {
    gemm(run, up);
    gemm(run, down);
  }
  virtual void layer(Run& run, const Layer& layer) const {
    if (layer.route) route(run, *layer.route);
    sort(run, layer.sort);
    if (layer.weigh_input) spread(run, *layer.weigh_input);
    project(run, layer.up, layer.down);
    combine(run, layer.combine);
  }
};

// Best first.
std::span<const Backend* const> cpu_backends();
std::span<const Backend* const> cuda_backends();

}  // namespace moesaic
