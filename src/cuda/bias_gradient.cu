// A block sums a few columns of one expert's rows. Its teams take the rows in turn, and their sums are added in order.
#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"
#include "cuda/portable.h"

namespace moesaic::cuda {
namespace {

constexpr int kLanes = 16;
constexpr int kTeams = 32;

template <class Pieces>
__global__ void __launch_bounds__(kLanes* kTeams)
    bias_gradient_kernel(const __grid_constant__ BiasGradient step, unsigned blocks_per_expert) {
  constexpr int kColumns = kLanes * Pieces::kSize;
  __shared__ float partials[kTeams][kColumns];
  const unsigned expert = blockIdx.x / blocks_per_expert;
  const int64_t first_column = int64_t{blockIdx.x % blocks_per_expert} * kColumns;
  const unsigned lane = threadIdx.x % kLanes;
  const int team = static_cast<int>(threadIdx.x / kLanes);
  const int64_t piece = first_column / Pieces::kSize + lane;
  await_previous_kernel();

  float sums[Pieces::kSize] = {};
  const int end = piece * Pieces::kSize < step.out.columns ? step.offsets[expert + 1] : 0;
#pragma unroll 2
  for (int row = step.offsets[expert] + team; row < end; row += kTeams) {
    const int64_t source = step.in.source(row);
    float values[Pieces::kSize];
    Pieces::load(step.in.matrix, source, piece, values);
    const float factor = step.factors ? step.factors.at(source, step.in.slots[row] % step.in.top_k) : 1.F;
#pragma unroll
    for (int i = 0; i < Pieces::kSize; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < Pieces::kSize; ++i) partials[team][lane * Pieces::kSize + i] = sums[i];
  __syncthreads();

  const int64_t column = first_column + threadIdx.x;
  if (threadIdx.x >= kColumns || column >= step.out.columns) return;
  float sum = 0;
  for (const auto& partial : partials) sum += partial[threadIdx.x];
  step.out.set(expert, column, step.accumulate ? step.out.at(expert, column) + sum : sum);
}

}  // namespace

void Portable::bias_gradient(Run& run, const BiasGradient& step) const {
  with_pieces({step.in.matrix}, [&]<class Pieces>(Pieces) {
    const int64_t blocks_per_expert = ceil_div(step.out.columns, kLanes * Pieces::kSize);
    launch(run, bias_gradient_kernel<Pieces>, {blocks_for(step.experts * blocks_per_expert), kLanes * kTeams}, step,
           static_cast<unsigned>(blocks_per_expert));
  });
}

}  // namespace moesaic::cuda
