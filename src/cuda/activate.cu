#include "core/activation.h"
#include "cuda/element.cuh"
#include "cuda/portable.h"
#include "cuda/row_grid.cuh"

namespace moesaic::cuda {
namespace {

// Where the gate and the up values of an output lie, in elements or in whole vectors alike.
struct Sources {
  int64_t gate;
  int64_t up;

  __device__ __forceinline__ Sources(const Activate& step, int64_t item, int64_t items)
      : gate(step.interleaved ? 2 * item : item),
        up(step.interleaved        ? gate + 1
           : step.activation.gated ? gate + items
                                   : gate) {}
};

template <class Element>
__global__ void __launch_bounds__(RowGrid::kThreads)
    activate_vectors(const __grid_constant__ Activate step, RowGrid grid) {
  const auto [row, item, exists] = grid.place(blockIdx.x);
  const Sources sources(step, item, grid.items());
  await_previous_kernel();
  if (!exists) return;
  const auto* in = reinterpret_cast<const uint4*>(step.in.row<Element>(row));
  float gate[kVectorSize<Element>];
  float up[kVectorSize<Element>];
  unpack<Element>(in[sources.gate], gate);
  unpack<Element>(in[sources.up], up);
  if (step.interleaved) deinterleave(gate, up);
  apply_activation(step.activation, gate, up);
  reinterpret_cast<uint4*>(step.out.row<Element>(row))[item] = pack<Element>(gate);
}

__global__ void __launch_bounds__(RowGrid::kThreads)
    activate_elements(const __grid_constant__ Activate step, RowGrid grid) {
  const auto [row, column, exists] = grid.place(blockIdx.x);
  const Sources sources(step, column, grid.items());
  await_previous_kernel();
  if (!exists) return;
  float gate[] = {step.in.at(row, sources.gate)};
  float up[] = {step.in.at(row, sources.up)};
  apply_activation(step.activation, gate, up);
  step.out.set(row, column, gate[0]);
}

}  // namespace

void Portable::activate(Run& run, const Activate& step) const {
  if (!step.in.has_vectors_of(kVectorBytes) || !step.out.has_vectors_of(kVectorBytes)) {
    const RowGrid grid(step.out.rows, step.out.columns);
    return launch(run, activate_elements, grid.grid(), step, grid);
  }
  with_element(step.in.dtype, [&]<class Element>(Element) {
    const RowGrid grid(step.out.rows, step.out.columns / kVectorSize<Element>);
    launch(run, activate_vectors<Element>, grid.grid(), step, grid);
  });
}

}  // namespace moesaic::cuda
