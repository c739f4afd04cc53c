#include "core/formats.h"
#include "cuda/gemm.cuh"

namespace moesaic::cuda {
namespace {

// Any format, blocks and strides, decoded one weight at a time.
template <class Tile>
class AnyWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, false>;
  static constexpr int kStageBytes = Layout::kBytes;
  static constexpr int kScratchBytes = 0;

  __device__ __forceinline__ AnyWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights), expert_(expert), outputs_(outputs) {}

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    const auto fetch = [&](int output, int input) { return weight_at(weights_, expert_, output, input); };
    fill_panel<Tile, Layout, 1>(stage, outputs_, depth, end, fetch, [](float weight) { return weight; });
  }

  __device__ __forceinline__ const char* finish(const char* stage, char*, int, int) const { return stage; }

 private:
  const WeightStack& weights_;
  int expert_;
  const int32_t* outputs_;
};

}  // namespace

void quantised_gemm(const Run& run, const Gemm& step) {
  with_element(step.in.dtype, [&]<class Element>(Element) {
    launch_gemm<MediumTile<Element>, AnyWeights<MediumTile<Element>>>(run, step, false);
  });
}

}  // namespace moesaic::cuda
