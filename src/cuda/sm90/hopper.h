// The back end for sm_90. What its kernels cannot take goes to the portable ones.
#pragma once

#include "cuda/portable.h"
#include "cuda/sm90/kernels.h"

namespace moesaic::cuda::sm90 {

// One product, or two of which the second reads the first.
using Products = std::initializer_list<const Gemm*>;

class Hopper : public Portable {
 public:
  explicit Hopper(std::string_view name, std::optional<TileSize> pinned = {}) : name_(name), pinned_(pinned) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] bool runs_on(int device) const override;

  void logits(Run& run, const Logits& step) const override;
  void gemm(Run& run, const Gemm& step) const override;
  void project(Run& run, const Gemm& up, const Gemm& down) const override;
  void layer(Run& run, const Layer& layer) const override;
  void weight_gradient(Run& run, const WeightGradient& step) const override;

 private:
  // Null unless one variant of the persistent kernel can do them all.
  [[nodiscard]] const Kernel* kernel_for(const Run& run, Products products) const;

  std::string_view name_;
  std::optional<TileSize> pinned_;
};

}  // namespace moesaic::cuda::sm90
