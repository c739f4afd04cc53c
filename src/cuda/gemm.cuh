// The grouped product. A block makes one tile: some outputs (the left operand) for some rows of one expert (the right).
//
//   offsets --prefix sum--> this block's expert and rows --slots--> source rows
//   weights, source rows --cuda/tile_product.cuh--> sums --shared memory--> bias, activation --> out
//
// The grid is sized for the worst routing, and blocks past the last tile leave at once. A `Weights` policy is an
// operand (see cuda/operands.cuh) that is made from (step, expert, outputs, chunked).
#pragma once

#include "core/activation.h"
#include "core/steps.h"
#include "cuda/operands.cuh"
#include "cuda/scan.cuh"

namespace moesaic::cuda {

struct GemmPlan {
  int output_tiles = 0;
  bool chunked_weights = false;
  bool chunked_in = false;
};

struct TilePlace {
  int expert;
  int first_row;
  int rows;
  int output_tile;
};

// Returns false if there is no tile for this block.
template <class Tile>
__device__ __forceinline__ bool find_tile(const Gemm& step, int output_tiles, TilePlace& place) {
  // Within an expert, blocks cover a band of this many tiles of rows at a time, so that both operands stay in L2.
  constexpr unsigned kBand = 16;
  const unsigned wanted = blockIdx.x / output_tiles;
  unsigned begin = 0;
  unsigned end = 0;
  const auto tiles_of = [&](int expert) {
    begin = step.offsets[expert];
    end = step.offsets[expert + 1];
    return ceil_div(end - begin, Tile::kRight);
  };
  return wanted < scan_sizes<Tile::kThreads>(
                      step.experts, tiles_of,
                      [&](int expert, unsigned first, unsigned tiles) {
                        if (wanted - first >= tiles) return;
                        const unsigned band_start = (wanted - first) / kBand * kBand;
                        const unsigned band = min(kBand, tiles - band_start);
                        const unsigned index = blockIdx.x - (first + band_start) * output_tiles;
                        const unsigned row = begin + (band_start + index % band) * Tile::kRight;
                        place = {expert, static_cast<int>(row), min(static_cast<int>(end - row), Tile::kRight),
                                 static_cast<int>(index / band)};
                      });
}

// The output that row `index` of a tile stands for, and how many outputs there are from it to the end of its half.
struct OutputRun {
  int first;
  int count;
};

template <class Tile>
__device__ __forceinline__ OutputRun output_run(const Gemm& step, int output_tile, int index) {
  constexpr int kHalf = Tile::kLeft / 2;
  const int outputs = static_cast<int>(step.weights.outputs);
  if (!step.has_halves()) return {output_tile * Tile::kLeft + index, outputs - output_tile * Tile::kLeft - index};
  const int column = output_tile * kHalf + index % kHalf;
  return {index / kHalf * (outputs / 2) + column, outputs / 2 - column};
}

// Each thread makes the same 16 bytes of several rows, from one run of sums or, for a gated activation, two.
template <class Tile>
__device__ __forceinline__ void store_tile(const Gemm& step, const TilePlace& place, const float* sums) {
  using Element = typename Tile::Element;
  constexpr int kRun = kVectorSize<Element>;
  constexpr int kRuns = Tile::kLeft / kRun;
  const bool gated = step.gated();
  const int thread = static_cast<int>(threadIdx.x);
  const int run = gated ? thread % (kRuns / 2) : thread % kRuns;
  const int first_index = (step.interleaved ? 2 * run : run) * kRun;
  const int second_index = first_index + (step.interleaved ? kRun : Tile::kLeft / 2);
  const OutputRun first = output_run<Tile>(step, place.output_tile, first_index);
  const OutputRun second = gated ? output_run<Tile>(step, place.output_tile, second_index) : OutputRun{};
  const OutputRun result = step.interleaved ? OutputRun{first.first / 2, first.count / 2} : first;
  if (result.count <= 0) return;

  float first_bias[kRun] = {};
  float second_bias[kRun] = {};
  if (step.bias) {
    FloatBatch<kRun>(step.bias, place.expert, first.first, first.count).get(first_bias);
    FloatBatch<kRun>(step.bias, place.expert, second.first, second.count).get(second_bias);
  }
  const int rows_at_once = Tile::kThreads / kRuns * (gated ? 2 : 1);
#pragma unroll 1
  for (int i = gated ? thread / (kRuns / 2) : thread / kRuns; i < place.rows; i += rows_at_once) {
    const int row = place.first_row + i;
    const auto read = [&](int index, const OutputRun& outputs, const float (&bias)[kRun], float (&values)[kRun]) {
      load_floats(sums + i * Sums<Tile>::kSharedStride + index, values);
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[j] += bias[j];
      if (step.preactivations) store_run<Element>(step.preactivations, row, outputs.first, values, outputs.count);
    };
    float gate[kRun];
    float up[kRun] = {};
    read(first_index, first, first_bias, gate);
    if (gated) read(second_index, second, second_bias, up);
    if (step.interleaved) deinterleave(gate, up);
    if (step.activated) apply_activation(step.activation, gate, up);
    store_run<Element>(step.out, row, result.first, gate, result.count);
  }
}

template <class Tile>
using RowsOperand = PlainOperand<Tile, Tile::kRight, false>;

template <class Tile, class Weights>
__global__ void __launch_bounds__(Tile::kThreads) gemm_kernel(const __grid_constant__ Gemm step, const GemmPlan plan) {
  static_assert(Tile::kLeft <= Tile::kThreads && Tile::kRight <= Tile::kThreads);
  extern __shared__ __align__(128) char stages[];
  __shared__ TilePlace place;
  __shared__ int32_t outputs[Tile::kLeft];
  __shared__ int32_t sources[Tile::kRight];
  await_previous_kernel();
  if (!find_tile<Tile>(step, plan.output_tiles, place)) return;

  const int thread = static_cast<int>(threadIdx.x);
  if (thread < Tile::kLeft) {
    const OutputRun run = output_run<Tile>(step, place.output_tile, thread);
    outputs[thread] = run.count > 0 ? run.first : -1;
  }
  if (thread < Tile::kRight) {
    const int row = place.first_row + thread;
    sources[thread] = thread >= place.rows ? -1 : step.slots != nullptr ? step.slots[row] / step.top_k : row;
  }
  __syncthreads();

  Weights weights(step, place.expert, outputs, plan.chunked_weights);
  RowsOperand<Tile> in(step.in, sources, plan.chunked_in);
  Sums<Tile> sums;
  multiply(weights, in, place.rows, 0, static_cast<int>(step.weights.inputs), stages, sums, [](int) {});
  sums.share(reinterpret_cast<float*>(stages));
  store_tile<Tile>(step, TilePlace(place), reinterpret_cast<const float*>(stages));
}

template <class Tile, class Weights>
void launch_gemm(const Run& run, const Gemm& step, bool chunked_weights) {
  const int64_t rows = step.out.rows;
  const int64_t row_tiles = (rows + std::min<int64_t>(rows, step.experts) * (Tile::kRight - 1)) / Tile::kRight;
  const GemmPlan plan{static_cast<int>(ceil_div(step.weights.outputs, Tile::kLeft)), chunked_weights,
                      has_chunks<typename Tile::Element>(step.in, false)};
  const size_t shared_bytes = product_shared_bytes<Tile, Weights, RowsOperand<Tile>>(step.weights.inputs);
  launch(run, gemm_kernel<Tile, Weights>, {blocks_for(row_tiles * plan.output_tiles), Tile::kThreads, shared_bytes},
         step, plan);
}

// Calls `function` with the tile for a step: the narrowest that most experts' rows fit in. fp32 is bound by
// arithmetic early, and gains nothing from the widest.
template <class Element, class Function>
void with_tile(const Gemm& step, Function function) {
  const int64_t rows = ceil_div(step.likely_rows(), step.likely_experts());
  if (rows <= 12) return function(NarrowTile<Element>{});
  if constexpr (!std::is_same_v<Element, float>) {
    if (rows > 56) return function(WideTile<Element>{});
  }
  function(MediumTile<Element>{});
}

// Portable::gemm() for quantised weights.
void quantised_gemm(const Run& run, const Gemm& step);

}  // namespace moesaic::cuda
