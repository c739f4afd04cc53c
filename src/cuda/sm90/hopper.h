// The back end for sm_90. What its kernels cannot take goes to the portable ones.
#pragma once

#include "cuda/portable.h"
#include "cuda/sm90/kernels.h"

namespace moesaic::cuda::sm90 {

class Hopper : public Portable {
 public:
  explicit Hopper(std::string_view name, std::optional<TileSize> pinned = {}) : name_(name), pinned_(pinned) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] bool runs_on(int device) const override;

  void gemm(Run& run, const Gemm& step) const override;
  void project(Run& run, const Gemm& up, const Gemm& down) const override;
  void layer(Run& run, const Layer& layer) const override;
  void weight_gradient(Run& run, const WeightGradient& step) const override;

 private:
  // Null if the persistent kernel cannot do this step.
  [[nodiscard]] const Kernel* kernel_for(const Run& run, const Gemm& step, const Gemm& sized_by) const;
  // Null unless one kernel can do both.
  [[nodiscard]] const Kernel* kernel_for_both(const Run& run, const Gemm& up, const Gemm& down) const;

  std::string_view name_;
  std::optional<TileSize> pinned_;
};

}  // namespace moesaic::cuda::sm90
