#include "cuda/gemm.cuh"
#include "cuda/portable.h"

namespace moesaic::cuda {
namespace {

template <class Tile, bool kTransposed>
struct PlainWeights : PlainOperand<Tile, Tile::kLeft, kTransposed> {
  __device__ __forceinline__ PlainWeights(const Gemm& step, int expert, const int32_t* outputs, bool chunked)
      : PlainOperand<Tile, Tile::kLeft, kTransposed>(step.weights.data[expert], outputs, chunked) {}
};

template <class Tile>
void plain_gemm(const Run& run, const Gemm& step) {
  using Element = typename Tile::Element;
  const Stack& weights = step.weights.data;
  const bool transposed = weights.first.row_stride == 1 && weights.first.column_stride != 1;
  const bool cuts_chunk = transposed && step.has_halves() && step.weights.outputs / 2 % kVectorSize<Element> != 0;
  const bool chunked =
      has_chunks<Element>(weights.first, transposed) && weights.stride % kVectorSize<Element> == 0 && !cuts_chunk;
  if (transposed) {
    launch_gemm<Tile, PlainWeights<Tile, true>>(run, step, chunked);
  } else {
    launch_gemm<Tile, PlainWeights<Tile, false>>(run, step, chunked);
  }
}

}  // namespace

void Portable::gemm(Run& run, const Gemm& step) const {
  if (step.weights.format != Format::kPlain) return quantised_gemm(run, step);
  with_element(step.in.dtype, [&]<class Element>(Element) {
    with_tile<Element>(step, [&]<class Tile>(Tile) { plain_gemm<Tile>(run, step); });
  });
}

}  // namespace moesaic::cuda
