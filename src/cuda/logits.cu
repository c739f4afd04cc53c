// The router's product. Its segments (see logits.cuh) are added by the one block that makes them all, by a block that
// has a warp for each, or by a second launch after each has had a block of its own.
#include "cuda/logits.cuh"
#include "cuda/operands.cuh"
#include "cuda/portable.h"

namespace moesaic::cuda {
namespace {

constexpr int kAddingThreads = 128;
constexpr int kPiece = 8;

struct Plan {
  Segments segments;
  int experts = 0;  // in a block of multiply_few()
  int expert_tiles = 0;
  bool chunked_router = false;
  bool chunked_x = false;
  float* partials = nullptr;  // [segments, T, E], if each segment has its own block
};

__device__ __forceinline__ float with_bias(const Logits& step, int64_t expert, float sum) {
  return step.bias ? sum + step.bias.at(0, expert) : sum;
}

template <class Tile>
using Router = PlainOperand<Tile, Tile::kLeft, false>;
template <class Tile>
using Tokens = PlainOperand<Tile, Tile::kRight, false>;

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads)
    multiply_segments(const __grid_constant__ Logits step, const Plan plan) {
  extern __shared__ __align__(128) char stages[];
  __shared__ int32_t experts[Tile::kLeft];
  __shared__ int32_t tokens[Tile::kRight];
  const int thread = static_cast<int>(threadIdx.x);
  const int first_expert = static_cast<int>(blockIdx.x % plan.expert_tiles) * Tile::kLeft;
  const int first_token = static_cast<int>(blockIdx.x / plan.expert_tiles) * Tile::kRight;
  const int token_count = name_rows(tokens, first_token, step.out.rows);
  name_rows(experts, first_expert, step.out.columns);
  __syncthreads();
  Router<Tile> router(step.router, experts, plan.chunked_router);
  Tokens<Tile> x(step.x, tokens, plan.chunked_x);
  const int begin = static_cast<int>(blockIdx.y) * plan.segments.length;
  const int depth = static_cast<int>(step.x.columns);
  const int end = plan.partials != nullptr ? begin + min(plan.segments.length, depth - begin) : depth;
  await_previous_kernel();

  Sums<Tile> total;
  Sums<Tile> sums;
  int segment_end = begin + plan.segments.length;
  multiply(router, x, token_count, begin, end, stages, sums, [&](int reached) {
    if (reached != segment_end && reached < end) return;
    sums.move_to(total);
    segment_end += plan.segments.length;
  });
  auto* shared = reinterpret_cast<float*>(stages);
  total.share(shared);

  const int index = thread % Tile::kLeft;
  const int expert = experts[index];
  if (expert < 0) return;
  const int64_t columns = step.out.columns;
  float* out = plan.partials != nullptr ? plan.partials + blockIdx.y * step.out.rows * columns : step.out.row<float>(0);
  const float bias = plan.partials != nullptr ? 0.F : with_bias(step, expert, 0);
#pragma unroll 4
  for (int i = thread / Tile::kLeft; i < token_count; i += Tile::kThreads / Tile::kLeft) {
    out[(first_token + i) * columns + expert] = shared[i * Sums<Tile>::kSharedStride + index] + bias;
  }
}

__global__ void __launch_bounds__(kAddingThreads) add_segments(const __grid_constant__ Logits step, const Plan plan) {
  const int64_t size = step.out.rows * step.out.columns;
  const int64_t index = int64_t{blockIdx.x} * kAddingThreads + threadIdx.x;
  const int64_t expert = index % step.out.columns;
  await_previous_kernel();
  if (index >= size) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Segments::kMost; ++i) sum += i < plan.segments.count ? plan.partials[i * size + index] : 0.F;
  step.out.row<float>(0)[index] = with_bias(step, expert, sum);
}

// For a few tokens, straight from global memory into registers: a block takes kPiece tokens and `plan.experts` experts.
// A lane reads four neighbouring inputs of each 16, which are added in one step whatever their order.
template <class Element>
__global__ void __launch_bounds__(Segments::kMost* kWarpSize)
    multiply_few(const __grid_constant__ Logits step, const Plan plan) {
  constexpr int kBatch = 32;
  __shared__ float2 partials[Segments::kMost][kWarpSize];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int first_expert = static_cast<int>(blockIdx.x) * plan.experts;
  const int experts = min(plan.experts, static_cast<int>(step.out.columns) - first_expert);
  const int token = static_cast<int>(blockIdx.y) * kPiece + lane / 4;
  const int begin = warp * plan.segments.length;
  const int depth = min(plan.segments.length, static_cast<int>(step.x.columns) - begin);
  const Element* router = step.router.row<Element>(first_expert + lane / 4) + begin;
  const Element* x = step.x.row<Element>(token) + begin;
  const int router_depth = lane / 4 < experts ? depth : 0;
  const int x_depth = token < step.out.rows ? depth : 0;
  for (int at = lane % 4 * 32; at < router_depth; at += 128) prefetch_to_l2(router + at);
  await_previous_kernel();

  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < depth; first += 16 * kBatch) {
    uint2 weights[kBatch] = {};
    uint2 inputs[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + 16 * i + lane % 4 * 4;
      if (at < router_depth) weights[i] = *reinterpret_cast<const uint2*>(router + at);
      if (at < x_depth) inputs[i] = *reinterpret_cast<const uint2*>(x + at);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 8 == 0 && first + 16 * i >= depth) break;
      mma<Element>(sums, {inputs[i].x, 0, inputs[i].y, 0}, weights[i].x, weights[i].y);
    }
  }
  partials[warp][lane] = {sums[0], sums[1]};
  __syncthreads();

  const int expert = lane % 4 * 2 + warp;
  if (warp >= 2 || expert >= experts || token >= step.out.rows) return;
  float sum = 0;
  for (const auto& partial : partials) sum += warp == 0 ? partial[lane].x : partial[lane].y;
  step.out.row<float>(token)[first_expert + expert] = with_bias(step, first_expert + expert, sum);
}

// Returns false if multiply_few() cannot take the step, or would need more blocks than run at once.
template <class Element>
bool launch_few(const Run& run, const Logits& step, Plan plan, int multiprocessors) {
  if constexpr (sizeof(Element) == 2) {
    if (!has_chunks<Element>(step.router, false) || !has_chunks<Element>(step.x, false)) return false;
    const int64_t pieces = ceil_div(step.out.rows, kPiece);
    for (plan.experts = 1; plan.experts <= kPiece; plan.experts *= 2) {
      const int64_t blocks = ceil_div(step.out.columns, plan.experts);
      if (blocks * pieces > multiprocessors) continue;
      launch(run, multiply_few<Element>, {dim3(blocks, pieces), Segments::kMost * kWarpSize}, step, plan);
      return true;
    }
  }
  return false;
}

template <class Tile>
int64_t tiles_of(const Logits& step) {
  return ceil_div(step.out.columns, Tile::kLeft) * ceil_div(step.out.rows, Tile::kRight);
}

template <class Tile>
void launch_logits(Run& run, const Logits& step, Plan plan, bool split) {
  plan.expert_tiles = static_cast<int>(ceil_div(step.out.columns, Tile::kLeft));
  plan.chunked_router = has_chunks<typename Tile::Element>(step.router, false);
  plan.chunked_x = has_chunks<typename Tile::Element>(step.x, false);
  const int64_t size = step.out.rows * step.out.columns;
  Grid grid{blocks_for(tiles_of<Tile>(step)), Tile::kThreads,
            product_shared_bytes<Tile, Router<Tile>, Tokens<Tile>>(split ? plan.segments.length : step.x.columns)};
  if (split) {
    plan.partials = run.take<float>(plan.segments.count * size);
    grid.blocks.y = plan.segments.count;
  }
  launch(run, multiply_segments<Tile>, grid, step, plan);
  if (split) launch(run, add_segments, {blocks_for(size, kAddingThreads), kAddingThreads}, step, plan);
}

}  // namespace

void Portable::logits(Run& run, const Logits& step) const {
  const Plan plan{Segments(step.x.columns)};
  const int multiprocessors = device_facts(run.device()).multiprocessors;
  with_element(step.x.dtype == step.router.dtype ? step.x.dtype : DType::kFloat32, [&]<class Element>(Element) {
    // A dry run goes on, so that its workspace serves for any alignment.
    if (!run.dry() && launch_few<Element>(run, step, plan, multiprocessors)) return;
    if (tiles_of<NarrowTile<Element>>(step) * plan.segments.count <= 2 * multiprocessors) {
      launch_logits<NarrowTile<Element>>(run, step, plan, plan.segments.count > 1);
    } else {
      const bool split = plan.segments.count > 1 && 2 * tiles_of<MediumTile<Element>>(step) < multiprocessors;
      launch_logits<MediumTile<Element>>(run, step, plan, split);
    }
  });
}

}  // namespace moesaic::cuda
