// The activation on its own, and its backward pass.
#include <algorithm>

#include "core/dual.h"
#include "cuda/portable.h"
#include "cuda/row_grid.cuh"
#include "cuda/team.cuh"

namespace moesaic::cuda {
namespace {

// The gate and up values behind one of the `pieces` pieces of an output row.
template <class Pieces>
class GateAndUp {
 public:
  float gate[Pieces::kSize];
  float up[Pieces::kSize] = {};

  __device__ __forceinline__ GateAndUp(bool gated, bool interleaved, int64_t piece, int64_t pieces)
      : gated_(gated),
        interleaved_(interleaved),
        first_(interleaved ? 2 * piece : piece),
        second_(first_ + (interleaved ? 1 : pieces)) {}

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row) {
    Pieces::load(matrix, row, first_, gate);
    Pieces::load(matrix, row, gated_ ? second_ : first_, up);
    if (interleaved_) deinterleave(gate, up);
  }

  __device__ __forceinline__ void store(const Matrix& matrix, int64_t row) {
    if (interleaved_) interleave(gate, up);
    Pieces::store(matrix, row, first_, gate);
    if (gated_) Pieces::store(matrix, row, second_, up);
  }

 private:
  bool gated_;
  bool interleaved_;
  int64_t first_;
  int64_t second_;
};

template <class Pieces>
__global__ void __launch_bounds__(RowGrid::kThreads)
    activate_kernel(const __grid_constant__ Activate step, RowGrid grid) {
  const auto [row, piece, exists] = grid.place(blockIdx.x);
  GateAndUp<Pieces> values(step.activation.gated, step.interleaved, piece, grid.items());
  await_previous_kernel();
  if (!exists) return;
  values.load(step.in, row);
  apply_activation(step.activation, values.gate, values.up);
  Pieces::store(step.out, row, piece, values.gate);
}

// Returns this piece's share of the row's dot product.
template <class Pieces>
__device__ __forceinline__ float differentiate_piece(const ActivateBackward& step, int64_t row, int piece, int pieces,
                                                     float factor) {
  GateAndUp<Pieces> slopes(step.activation.gated, step.interleaved, piece, pieces);
  float incoming[Pieces::kSize];
  float activated[Pieces::kSize];
  Pieces::load(step.d_activated, row, piece, incoming);
  slopes.load(step.preactivations, row);
  differentiate_activation(step.activation, slopes.gate, slopes.up, activated);
  float dot = 0;
#pragma unroll
  for (int i = 0; i < Pieces::kSize; ++i) {
    dot = fmaf(incoming[i], activated[i], dot);
    slopes.gate[i] *= factor * incoming[i];
    slopes.up[i] *= factor * incoming[i];
    activated[i] *= factor;
  }
  if (step.d_preactivations) slopes.store(step.d_preactivations, row);
  if (step.weighted) Pieces::store(step.weighted, row, piece, activated);
  return dot;
}

using Warp = Team<kWarpSize>;

// A warp takes `rows_per_warp` rows, at most 32, and begins by reading all their slots and factors, a lane for each.
template <class Pieces>
__global__ void __launch_bounds__(Warp::kThreads)
    activate_backward_kernel(const __grid_constant__ ActivateBackward step, int rows_per_warp) {
  const Warp warp;
  const int pieces = static_cast<int>(step.d_activated.columns / Pieces::kSize);
  const int64_t first_row = warp.index() * rows_per_warp;
  await_previous_kernel();
  int32_t slot = -1;
  if (warp.rank() < rows_per_warp && first_row + warp.rank() < step.d_activated.rows) {
    slot = step.slots != nullptr ? step.slots[first_row + warp.rank()] : 0;
  }
  const auto top_k = static_cast<int32_t>(step.factors.columns);
  const float own_factor = step.factors && slot >= 0 ? step.factors.at(slot / top_k, slot % top_k) : 1.F;
  for (unsigned left = __ballot_sync(kAllLanes, slot >= 0); left != 0; left &= left - 1) {
    const int index = __ffs(static_cast<int>(left)) - 1;
    const float factor = __shfl_sync(kAllLanes, own_factor, index);
    float dot = 0;
#pragma unroll 1
    for (int piece = warp.rank(); piece < pieces; piece += kWarpSize) {
      dot += differentiate_piece<Pieces>(step, first_row + index, piece, pieces, factor);
    }
    dot = warp.sum(dot);
    if (step.dots != nullptr && warp.rank() == 0) step.dots[first_row + index] = dot;
  }
}

}  // namespace

void Portable::activate(Run& run, const Activate& step) const {
  with_pieces({step.in, step.out}, [&]<class Pieces>(Pieces) {
    const RowGrid grid(step.out.rows, step.out.columns / Pieces::kSize);
    launch(run, activate_kernel<Pieces>, grid.grid(), step, grid);
  });
}

void Portable::activate_backward(Run& run, const ActivateBackward& step) const {
  constexpr int64_t kElementsPerWarp = 1024;  // enough to make up for the wait for slots and factors
  const int64_t columns = std::max<int64_t>(step.d_activated.columns, kElementsPerWarp / kWarpSize);
  const auto rows_per_warp = static_cast<int>(ceil_div(kElementsPerWarp, columns));
  with_pieces({step.preactivations, step.d_activated, step.d_preactivations, step.weighted}, [&]<class Pieces>(Pieces) {
    launch(run, activate_backward_kernel<Pieces>, Warp::grid(ceil_div(step.d_activated.rows, rows_per_warp)), step,
           rows_per_warp);
  });
}

}  // namespace moesaic::cuda
