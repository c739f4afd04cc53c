#include <algorithm>

#include "cuda/combine.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/hopper.h"
#include "cuda/sm90/tensor_map.h"

namespace moesaic::cuda::sm90 {
namespace {

bool is_transposed(const WeightStack& weights) { return weights.data.first.column_stride != 1; }

// The weights with their contiguous axis last.
Stack as_stored(const WeightStack& weights) {
  Stack stack = weights.data;
  if (is_transposed(weights)) {
    std::swap(stack.first.rows, stack.first.columns);
    std::swap(stack.first.row_stride, stack.first.column_stride);
  }
  return stack;
}

// The number of rows plays no part, so a token takes the same path in every batch.
bool fits_kernel(const Gemm& step) {
  const Matrix& in = step.in;
  return step.weights.format == Format::kPlain && in.dtype != DType::kFloat32 && in.has_vectors_of(kVectorBytes) &&
         in.row_stride <= INT32_MAX && step.out.has_vectors_of(kVectorBytes) &&
         (!step.preactivations || step.preactivations.has_vectors_of(kVectorBytes)) &&
         can_map(as_stored(step.weights), step.experts);
}

// The tile policy.
TileSize choose_tile(const Gemm& step, int multiprocessors) {
  const int64_t rows = step.out.rows;
  const int64_t active = std::min<int64_t>(rows, step.experts);
  if (rows <= 4 * active) return TileSize::kSmall;
  const int64_t large_tiles = std::max(active, rows / 160) * ceil_div(step.weights.outputs, 256);
  return rows <= 48 * active || large_tiles < multiprocessors ? TileSize::kMedium : TileSize::kLarge;
}

// Lays out a job for these products and launches it. `job` comes with its small batch, if it has one.
void run_job(Run& run, const Kernel& kernel, Job& job, std::initializer_list<const Gemm*> products) {
  const Gemm& first = **products.begin();
  const int64_t rows = first.out.rows;
  const int64_t most_groups = rows / kernel.tokens + std::min<int64_t>(rows, first.experts);
  job.head = run.take<QueueHead>(1);
  job.counter_count = products.size() > 1 ? static_cast<int32_t>(most_groups) + 1 : 0;
  job.counters = run.take<uint32_t>(job.counter_count);
  if (run.dry() || rows == 0) return;

  int64_t most_tiles = 0;
  for (const Gemm* gemm : products) {
    Pass& pass = job.passes[job.pass_count++];
    pass.gemm = *gemm;
    pass.blocks = static_cast<int32_t>(ceil_div(gemm->weights.outputs, kernel.rows));
    pass.steps = static_cast<int32_t>(ceil_div(gemm->weights.inputs, kernel.depth));
    pass.weight_map = make_map(as_stored(gemm->weights), gemm->experts, kernel.weight_box);
    pass.maps_input = kernel.input_box > 0 && gemm->slots == nullptr && !job.is_small && can_map({gemm->in}, 1);
    if (pass.maps_input) pass.input_map = make_map({gemm->in}, 1, kernel.input_box);
    most_tiles += most_groups * pass.blocks;
  }
  kernel.launch(run, job, static_cast<int>(std::min<int64_t>(most_tiles, device_facts(run.device()).multiprocessors)));
}

bool is_small(const Layer& layer) {
  const Sort& sort = layer.sort;
  return !layer.weigh_input && sort.rows > 0 && sort.rows <= SmallBatch::kMaxSlots &&
         (!layer.route || sort.ids.rows <= SmallBatch::kMaxTokensToRoute) &&
         sort.experts.local <= SmallBatch::kMaxExperts && has_vectors(layer.combine) &&
         layer.combine.out.rows * layer.combine.out.columns <= INT32_MAX;
}

}  // namespace

bool Hopper::runs_on(int device) const { return device_facts(device).capability == 90; }

const Kernel* Hopper::kernel_for(const Run& run, const Gemm& step, const Gemm& sized_by) const {
  if (!fits_kernel(step)) return nullptr;
  const TileSize size = pinned_ ? *pinned_ : choose_tile(sized_by, device_facts(run.device()).multiprocessors);
  const bool transposed = is_transposed(step.weights);
  return step.in.dtype == DType::kBFloat16 ? &plain_kernel<__nv_bfloat16>(size, transposed)
                                           : &plain_kernel<__half>(size, transposed);
}

const Kernel* Hopper::kernel_for_both(const Run& run, const Gemm& up, const Gemm& down) const {
  const Kernel* kernel = kernel_for(run, up, up);
  return kernel == kernel_for(run, down, up) ? kernel : nullptr;
}

void Hopper::gemm(Run& run, const Gemm& step) const {
  const Kernel* kernel = kernel_for(run, step, step);
  if (kernel == nullptr) return Portable::gemm(run, step);
  Job job{};
  run_job(run, *kernel, job, {&step});
}

void Hopper::project(Run& run, const Gemm& up, const Gemm& down) const {
  const Kernel* kernel = kernel_for_both(run, up, down);
  if (kernel == nullptr) return Backend::project(run, up, down);
  Job job{};
  run_job(run, *kernel, job, {&up, &down});
}

void Hopper::layer(Run& run, const Layer& layer) const {
  const Kernel* kernel = is_small(layer) ? kernel_for_both(run, layer.up, layer.down) : nullptr;
  if (kernel == nullptr || !kernel->takes_small) return Portable::layer(run, layer);
  Job job{.is_small = true,
          .small = {layer.route.has_value(), layer.sort.ids, layer.sort.experts, layer.route.value_or(Route{}), layer.combine}};
  run_job(run, *kernel, job, {&layer.up, &layer.down});
}

}  // namespace moesaic::cuda::sm90
