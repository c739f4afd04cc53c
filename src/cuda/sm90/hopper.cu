#include <algorithm>
#include <bit>
#include <cmath>

#include "core/formats.h"
#include "cuda/combine.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/hopper.h"
#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/tensor_map.h"

namespace moesaic::cuda::sm90 {
namespace {

constexpr int kFewestRows = 32;  // of the weights in a tile

bool is_transposed(const WeightStack& weights) {
  return weights.format == Format::kPlain && weights.data.first.column_stride != 1;
}

// The weights with their contiguous axis last.
Stack as_stored(const WeightStack& weights) {
  Stack stack = weights.data;
  if (is_transposed(weights)) {
    std::swap(stack.first.rows, stack.first.columns);
    std::swap(stack.first.row_stride, stack.first.column_stride);
  }
  return stack;
}

// What fp8_weights.cuh and decoded_weights.cuh need.
bool fits_policy(const Gemm& step) {
  const WeightStack& w = step.weights;
  if (w.format == Format::kPlain) return true;
  if (w.transposed || w.scales.first.column_stride != 1 || (w.zeros && w.zeros.first.column_stride != 1)) return false;
  if (w.format != Format::kFp8 && w.inputs % kDealtGroup != 0) return false;
  if (scales_whole_rows(w) && !w.zeros) return true;
  if (w.format != Format::kFp8) {
    const bool has_plain_blocks = shares_scale(w, 16) && std::has_single_bit(static_cast<uint32_t>(w.block_columns));
    return w.block_rows == 1 && (scales_whole_rows(w) || has_plain_blocks) &&
           std::max(w.scales.first.row_stride, w.zeros.first.row_stride) < 1 << 30;
  }
  const int64_t half = step.has_halves() ? w.outputs / 2 : 0;
  const int64_t part = w.parts > 1 ? w.rows_per_part : 0;
  return w.block_columns == kFp8Group && w.column_offset == 0 && (w.block_rows | w.row_offset | half | part) % 16 == 0;
}

// The number of rows plays no part, so a token takes the same path in every batch.
bool fits_kernel(const Gemm& step) {
  const Matrix& in = step.in;
  return fits_policy(step) && in.dtype != DType::kFloat32 && in.has_vectors_of(kVectorBytes) &&
         in.row_stride <= INT32_MAX && step.out.has_vectors_of(kVectorBytes) &&
         (!step.preactivations || step.preactivations.has_vectors_of(kVectorBytes)) &&
         can_map(as_stored(step.weights), step.experts);
}

const Kernel& find_kernel(TileSize size, const Gemm& gemm) {
  const auto find = [&]<class Element>(Element /*type*/) -> const Kernel& {
    return gemm.weights.format == Format::kPlain ? plain_kernel<Element>(size, is_transposed(gemm.weights))
                                                 : quantised_kernel<Element>(size, gemm.weights.format);
  };
  return gemm.in.dtype == DType::kBFloat16 ? find(__nv_bfloat16{}) : find(__half{});
}

// The groups of rows that a product would have under `kernel` if the routing were random: half of the experts are taken
// to have somewhat fewer rows than the mean, and half to have more.
int64_t likely_groups(const Kernel& kernel, const Gemm& gemm) {
  const int64_t experts = gemm.likely_experts();
  const double mean = static_cast<double>(gemm.likely_rows()) / experts;
  const double spread = experts > 1 ? std::sqrt(mean) : 0;
  const auto groups_of = [&](double rows) { return std::ceil(rows / kernel.tokens); };
  return experts * (groups_of(mean - spread / 2) + groups_of(mean + spread)) / 2;
}

// The work of each multiprocessor under `kernel`, counted in its longest tiles.
float waves_of(const Kernel& kernel, Products products, int multiprocessors) {
  const auto groups = static_cast<float>(likely_groups(kernel, **products.begin()));
  float work = 0;
  float longest = 0;
  for (const Gemm* gemm : products) {
    work += static_cast<float>(ceil_div(gemm->weights.outputs, kernel.rows)) * gemm->weights.inputs;
    longest = std::max<float>(longest, gemm->weights.inputs);
  }
  return groups * work / longest / multiprocessors;
}

// The tile policy, for the products of one launch. A larger tile costs less for each byte, so this takes the largest
// that the experts can fill, and of which there are enough to share out. `moesaic bench --tiles` checks the choice.
TileSize choose_tile(Products products, int multiprocessors) {
  struct Need {
    TileSize size;
    int rows_per_expert;
    float waves;
  };
  static constexpr Need kPlain[] = {
      {TileSize::kLarge, 90, 2}, {TileSize::kMedium, 12, 0.25}, {TileSize::kMedium, 0, 4}};
  static constexpr Need kFp8[] = {{TileSize::kLarge, 20, 0}, {TileSize::kMedium, 0, 2.5}};
  static constexpr Need kDecoded[] = {{TileSize::kLarge, 20, 0}, {TileSize::kMedium, 0, 2.5}};

  const Gemm& first = **products.begin();
  const Format format = first.weights.format;
  using Needs = std::span<const Need>;
  for (const Need& need : format == Format::kPlain ? Needs(kPlain)
                          : format == Format::kFp8 ? Needs(kFp8)
                                                   : Needs(kDecoded)) {
    const Kernel& kernel = find_kernel(need.size, first);
    const bool fills = first.likely_rows() >= need.rows_per_expert * first.likely_experts() &&
                       (kernel.rows <= 128 || first.weights.outputs > 128);
    if (fills && waves_of(kernel, products, multiprocessors) >= need.waves) return need.size;
  }
  return TileSize::kSmall;
}

// A multiprocessor can load only so fast, so where there are few tiles they are made thinner until all have a share.
int rows_to_use(const Kernel& kernel, const Gemm& gemm, int multiprocessors) {
  const int64_t outputs = gemm.weights.outputs;
  const int64_t groups = likely_groups(kernel, gemm);
  const int64_t waves = ceil_div(groups * ceil_div(outputs, kernel.rows), multiprocessors);
  if (waves > 2 || !kernel.has_one_box) return kernel.rows;
  const int64_t rows = round_up(ceil_div(outputs, waves * multiprocessors / groups), 2 * kernel.run);
  return std::max(static_cast<int>(rows), kFewestRows);
}

// Makes a pass read rows of another form that lie at `memory`. FP8 codes are followed by their scales.
void read_form(Pass& pass, RowForm form, void* memory) {
  const Matrix in = pass.gemm.in;
  pass.gemm.in = dense(memory, form == RowForm::kFp8 ? DType::kFloat8E4M3 : in.dtype, in.rows, in.columns);
  if (form != RowForm::kFp8) return;
  pass.input_scales = dense(pass.gemm.in.row<char>(in.rows), DType::kFloat32, in.rows, ceil_div(in.columns, kFp8Group));
}

// Two passes need no more memory for this: no form is larger than 16-bit rows, and the first pass's input borrows the
// end of the second one's output.
void use_form(Run& run, Job& job, RowForm form) {
  auto& [first, second] = job.passes;
  const Matrix in = first.gemm.in;
  const int64_t scale_bytes = ceil_div(in.columns, kFp8Group) * int64_t{sizeof(float)};
  const int64_t bytes = in.rows * (in.columns + (form == RowForm::kFp8 ? scale_bytes : in.columns));
  if (job.pass_count == 1) {
    read_form(first, form, run.take<char>(bytes));
  } else {
    const Matrix& out = second.gemm.out;
    job.borrowed_rows = static_cast<int32_t>(ceil_div(bytes, out.columns * element_size(out.dtype)));
    read_form(first, form, out.row<uint16_t>(out.rows - job.borrowed_rows));
    read_form(second, form, first.gemm.out.data);
    first.converts_output = true;
    first.gemm.out = second.gemm.in;
    first.output_scales = second.input_scales;
  }
  convert_rows(run, form, in, first.gemm.in, first.input_scales);
}

// initcheck would report open_queue() for reading a head that no kernel has written.
__global__ void write_head(QueueHead* head) {
  await_previous_kernel();
  *head = {};
}

// Lays out a job for these products and launches it. `job` comes with its small batch, if it has one.
void run_job(Run& run, const Kernel& kernel, Job& job, Products products) {
  const Gemm& first = **products.begin();
  const int64_t rows = first.out.rows;
  const int64_t most_groups = rows / kernel.tokens + std::min<int64_t>(rows, first.experts);
  job.head = run.take<QueueHead>(1);
  job.counter_count = products.size() > 1 ? static_cast<int32_t>(most_groups) + 1 : 0;
  job.counters = run.take<uint32_t>(job.counter_count);
  for (const Gemm* gemm : products) job.passes[job.pass_count++].gemm = *gemm;
  if (kernel.row_form != RowForm::kPlain && rows > 0) use_form(run, job, kernel.row_form);
  if (run.dry() || rows == 0) return;

  const int places = device_facts(run.device()).multiprocessors;
  int64_t most_tiles = 0;
  for (Pass& pass : std::span(job.passes, job.pass_count)) {
    const Gemm& gemm = pass.gemm;
    pass.rows = pass.converts_output ? kernel.rows : rows_to_use(kernel, gemm, places);
    pass.blocks = static_cast<int32_t>(ceil_div(gemm.weights.outputs, pass.rows));
    pass.steps = static_cast<int32_t>(ceil_div(gemm.weights.inputs, kernel.depth));
    pass.stages_in_flight = pass.rows > kFewestRows ? 4 : INT32_MAX;
    pass.block_stride = gemm.has_halves() ? pass.rows / 2 : pass.rows;
    pass.pair_stride = gemm.has_halves() ? kernel.run : 2 * kernel.run;
    pass.run_stride = gemm.has_halves() ? static_cast<int32_t>(gemm.weights.outputs / 2) : kernel.run;
    pass.is_swiglu = gemm.has_halves() && gemm.activation == Activation{};
    pass.by_top_k = Divisor(std::max(gemm.top_k, 1));
    const auto map_of = kernel.has_one_box && gemm.has_halves() ? make_pairing_map : make_map;
    pass.weight_map = map_of(as_stored(gemm.weights), gemm.experts, kernel.has_one_box ? pass.rows : kMmaRows,
                             kernel.weight_box_bytes);
    pass.maps_input = kernel.input_box_rows > 0 && gemm.slots == nullptr && !job.is_small && can_map({gemm.in}, 1);
    if (pass.maps_input) pass.input_map = make_map({gemm.in}, 1, kernel.input_box_rows);
    most_tiles += most_groups * pass.blocks;
  }
  if (kForSanitizer) launch(run, write_head, {dim3(1), 1}, job.head);
  kernel.launch(run, job, static_cast<int>(std::min<int64_t>(most_tiles, places)));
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

const Kernel* Hopper::kernel_for(const Run& run, Products products) const {
  if (!std::ranges::all_of(products, [](const Gemm* step) { return fits_kernel(*step); })) return nullptr;
  const TileSize size = pinned_ ? *pinned_ : choose_tile(products, device_facts(run.device()).multiprocessors);
  const Gemm& first = **products.begin();
  const Kernel* kernel = &find_kernel(size, first);
  return products.size() == 1 || kernel == &find_kernel(size, *products.begin()[1]) ? kernel : nullptr;
}

void Hopper::gemm(Run& run, const Gemm& step) const {
  const Kernel* kernel = kernel_for(run, {&step});
  if (kernel == nullptr) return Portable::gemm(run, step);
  Job job{};
  run_job(run, *kernel, job, {&step});
}

void Hopper::project(Run& run, const Gemm& up, const Gemm& down) const {
  const Kernel* kernel = kernel_for(run, {&up, &down});
  if (kernel == nullptr) return Backend::project(run, up, down);
  Job job{};
  run_job(run, *kernel, job, {&up, &down});
}

void Hopper::layer(Run& run, const Layer& layer) const {
  const Kernel* kernel = is_small(layer) ? kernel_for(run, {&layer.up, &layer.down}) : nullptr;
  if (kernel == nullptr || !kernel->takes_small) return Portable::layer(run, layer);
  Job job{.is_small = true,
          .small = {layer.route.has_value(), layer.sort.ids, layer.sort.experts, layer.route.value_or(Route{}),
                    layer.combine}};
  run_job(run, *kernel, job, {&layer.up, &layer.down});
}

}  // namespace moesaic::cuda::sm90
