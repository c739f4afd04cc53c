// A block makes one tile of one expert's gradient. The depth of the product (cuda/tile_product.cuh) is the expert's
// rows, so both operands are transposed. The gradient's columns are the left one, which makes them neighbours in the
// sums.
#include "cuda/operands.cuh"
#include "cuda/portable.h"
#include "cuda/weight_gradient.cuh"

namespace moesaic::cuda {
namespace {

template <class Element>
using GradientTile = std::conditional_t<std::is_same_v<Element, float>, MediumTile<Element>, WideTile<Element>>;

template <class Tile, int kColumns>
using Columns = PlainOperand<Tile, kColumns, true, SourceRows<Tile::kDepth, 1>>;

template <class Tile, class Out>
__device__ __forceinline__ void store_sums(const Matrix& out, bool accumulate, int first_row, int first_column,
                                           const float* sums) {
  constexpr int kRun = kVectorSize<Out>;
  constexpr int kRuns = Tile::kLeft / kRun;
  const int index = static_cast<int>(threadIdx.x % kRuns) * kRun;
  const int column = first_column + index;
  const int count = static_cast<int>(out.columns) - column;
  const int rows = min(static_cast<int>(out.rows) - first_row, Tile::kRight);
#pragma unroll 2
  for (int i = static_cast<int>(threadIdx.x / kRuns); i < rows; i += Tile::kThreads / kRuns) {
    float values[kRun];
    load_floats(sums + i * Sums<Tile>::kSharedStride + index, values);
    if (std::is_same_v<Out, float> && accumulate) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[j] += j < count ? out.row<float>(first_row + i)[column + j] : 0.F;
    }
    store_run<Out>(out, first_row + i, column, values, count);
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads)
    weight_gradient_kernel(const __grid_constant__ WeightGradient step, GradientTiles tiles, bool chunked_left,
                           bool chunked_right) {
  extern __shared__ __align__(128) char stages[];
  __shared__ int32_t out_rows[Tile::kRight];
  __shared__ int32_t out_columns[Tile::kLeft];
  const auto per_expert = static_cast<unsigned>(tiles.count());
  const unsigned expert = blockIdx.x / per_expert;
  const uint2 tile = tiles[blockIdx.x % per_expert];
  const int first_row = static_cast<int>(tile.y) * Tile::kRight;
  const int first_column = static_cast<int>(tile.x) * Tile::kLeft;
  const int rows = name_rows(out_rows, first_row, step.out.first.rows);
  name_rows(out_columns, first_column, step.out.first.columns);
  __syncthreads();
  await_previous_kernel();

  const int begin = step.offsets[expert];
  const int end = step.offsets[expert + 1];
  Columns<Tile, Tile::kLeft> right(transpose(step.right.matrix), out_columns, chunked_right, {step.right, begin, end});
  Columns<Tile, Tile::kRight> left(transpose(step.left.matrix), out_rows, chunked_left, {step.left, begin, end});
  Sums<Tile> sums;
  multiply(right, left, rows, begin, end, stages, sums, [](int) {});
  auto* shared = reinterpret_cast<float*>(stages);
  sums.share(shared);
  if (step.out.first.dtype == DType::kFloat32) {
    store_sums<Tile, float>(step.out[expert], step.accumulate, first_row, first_column, shared);
  } else {
    store_sums<Tile, typename Tile::Element>(step.out[expert], false, first_row, first_column, shared);
  }
}

}  // namespace

void Portable::weight_gradient(Run& run, const WeightGradient& step) const {
  with_element(step.left.matrix.dtype, [&]<class Element>(Element) {
    using Tile = GradientTile<Element>;
    const GradientTiles tiles(step.out.first, Tile::kRight, Tile::kLeft);
    const size_t bytes = product_shared_bytes<Tile, Columns<Tile, Tile::kLeft>, Columns<Tile, Tile::kRight>>(step.rows);
    launch(run, weight_gradient_kernel<Tile>, {blocks_for(step.experts * tiles.count()), Tile::kThreads, bytes}, step,
           tiles, has_chunks<Element>(step.left.matrix, false), has_chunks<Element>(step.right.matrix, false));
  });
}

}  // namespace moesaic::cuda
