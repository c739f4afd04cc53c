#include "cuda/combine.cuh"
#include "cuda/portable.h"
#include "cuda/row_grid.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kLoadsInFlight = 8;

// A thread takes as many vectors as it needs to have kLoadsInFlight loads under way.
template <class Element, int kSlots>
__global__ void __launch_bounds__(RowGrid::kThreads)
    combine_vectors(const __grid_constant__ Combine step, RowGrid grid) {
  const auto [token, item, exists] = grid.place(blockIdx.x);
  const int spacing = static_cast<int>(grid.items()) * kVectorSize<Element>;
  await_previous_kernel();
  if (exists)
    combine_vector<Element, kSlots, kLoadsInFlight / kSlots>(step, token, item * kVectorSize<Element>, spacing);
}

template <class Element>
__global__ void __launch_bounds__(RowGrid::kThreads)
    combine_elements(const __grid_constant__ Combine step, RowGrid grid) {
  constexpr int kSlots = 4;
  const auto [token, column, exists] = grid.place(blockIdx.x);
  await_previous_kernel();
  if (!exists) return;
  float sum = 0;
  for (int choice = 0; choice < step.row_map.columns; choice += kSlots) {
    const CombineTerms<Element, kSlots> terms(step, token, choice, column);
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      sum = fmaf(terms.factors[i], static_cast<float>(terms.sources[i] ? *terms.sources[i] : Element{}), sum);
    }
  }
  step.out.set(token, column, sum);
}

template <class Element, int kSlots>
void launch_vectors(const Run& run, const Combine& step) {
  const RowGrid grid(step.out.rows, ceil_div(step.out.columns / kVectorSize<Element>, kLoadsInFlight / kSlots));
  launch(run, combine_vectors<Element, kSlots>, grid.grid(), step, grid);
}

}  // namespace

void Portable::combine(Run& run, const Combine& step) const {
  with_element(step.out.dtype, [&]<class Element>(Element) {
    if (!has_vectors(step)) {
      const RowGrid grid(step.out.rows, step.out.columns);
      launch(run, combine_elements<Element>, grid.grid(), step, grid);
    } else if (step.row_map.columns <= 2) {
      launch_vectors<Element, 2>(run, step);
    } else if (step.row_map.columns <= 4) {
      launch_vectors<Element, 4>(run, step);
    } else {
      launch_vectors<Element, 8>(run, step);
    }
  });
}

}  // namespace moesaic::cuda
