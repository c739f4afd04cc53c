// The grouped product. Threads never wait for each other; each takes tasks from a Schedule:
//
//   the task's rows --gather, stage--> batch --+
//                                              +--Method--> a strip of fp32 sums --bias, activation--> out
//   weights, a block at a time ----------------+
//
// The method depends on the batch's rows but not on the threads, and adds each sum in a fixed order.
#include "cpu/schedule.h"
#include "cpu/simd/panel_kernels.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

// Enough to repay reading the weights, and few enough for the second cache to hold their sums.
constexpr int64_t kMostRows = 256;

// What all the threads agree on.
class Plan {
 public:
  explicit Plan(const Gemm& step)
      : step_(step),
        halves_(step.gated() && !step.interleaved ? 2 : 1),
        has_chunks_(StoredWeights::has_chunks(step.weights, (halves_ - 1) * span())),
        transposed_(StoredWeights::is_transposed(step.weights)),
        in_bf16_(step.in.dtype == DType::kBFloat16),
        most_dot_rows_(has_chunks_ && !transposed_ ? most_dot_rows(step.weights, in_bf16_) : 0) {}

  // Gates and ups that lie apart are multiplied as two halves. A task's outputs are those of one half.
  [[nodiscard]] int halves() const { return halves_; }
  [[nodiscard]] int64_t span() const { return step_.weights.outputs / halves_; }
  [[nodiscard]] bool has_chunks() const { return has_chunks_; }
  [[nodiscard]] int64_t most_rows() const { return smaller(kMostRows, larger(step_.out.rows, 1)); }

  // Changes only after powers of two, so that Buffers can try them all.
  [[nodiscard]] Method method(int64_t rows) const {
    if (rows <= most_dot_rows_) return dot_method(step_.weights, in_bf16_);
    if (rows <= kMostAxpyRows && has_chunks_ && transposed_ && step_.weights.format == Format::kPlain)
      return axpy_method(step_.weights);
    int64_t bound = 1;
    while (bound < rows) bound *= 2;
    return panel_method(step_.weights, in_bf16_, has_chunks_, bound);
  }

  [[nodiscard]] int64_t granule() const { return method(most_rows()).granule; }

 private:
  const Gemm& step_;
  int halves_;
  bool has_chunks_;
  bool transposed_;
  bool in_bf16_;
  int64_t most_dot_rows_;
};

// The bytes of a thread's buffers. They hold a batch of any size.
struct Buffers {
  int64_t batch = 0;
  int64_t sums = 0;
  int64_t panels = 0;
  int64_t scales = 0;

  Buffers(const Gemm& step, const Plan& plan) {
    for (int64_t size = 1; size < 2 * plan.most_rows(); size *= 2) {
      const Method method = plan.method(size);
      const int64_t rows = round_up(smaller(size, plan.most_rows()), method.group);
      batch = larger(batch, 4 * rows * round_up(step.weights.inputs, method.chunk) / method.depth);
      sums = larger(sums, 4 * rows * sums_stride(plan, method));
      panels = larger(panels, method.panel_bytes);
      scales = larger(scales, StoredWeights::scratch_bytes(step.weights, method.block_outputs, method.block_inputs));
    }
  }

  [[nodiscard]] int64_t total() const { return batch + sums + panels + scales; }

  // The extra cache line spreads the rows over the cache's sets.
  static int64_t sums_stride(const Plan& plan, const Method& method) {
    return plan.halves() * method.strip_outputs + 16;
  }
};

// The blocks of a task in the order of their use: by strip, then half, then inputs, then outputs.
class BlockWalk {
 public:
  BlockWalk(const Task& task, const Plan& plan, const Method& method, int64_t inputs)
      : method_(&method),
        expert_(task.expert),
        halves_(plan.halves()),
        span_(plan.span()),
        inputs_(inputs),
        end_(task.first_output + task.outputs),
        strip_(task.first_output) {}

  [[nodiscard]] bool done() const { return strip_ >= end_; }
  [[nodiscard]] Range strip() const { return {strip_, smaller(method_->strip_outputs, end_ - strip_)}; }
  [[nodiscard]] int64_t sums_column() const { return half_ * method_->strip_outputs + output_; }
  [[nodiscard]] Block block() const {
    return {expert_,
            {half_ * span_ + strip_ + output_, smaller(method_->block_outputs, strip().size - output_)},
            {input_, smaller(method_->block_inputs, inputs_ - input_)}};
  }

  void advance() {
    if (step(output_, method_->block_outputs, strip().size) || step(input_, method_->block_inputs, inputs_) ||
        step(half_, 1, halves_))
      return;
    strip_ += method_->strip_outputs;
  }

 private:
  // Returns false when the counter has wrapped around.
  static bool step(int64_t& counter, int64_t by, int64_t end) {
    counter = counter + by < end ? counter + by : 0;
    return counter != 0;
  }

  const Method* method_;
  int32_t expert_;
  int64_t halves_;
  int64_t span_;
  int64_t inputs_;
  int64_t end_;
  int64_t strip_;
  int64_t half_ = 0;
  int64_t input_ = 0;
  int64_t output_ = 0;  // within the strip
};

class Worker {
 public:
  Worker(const Gemm& step, const Plan& plan, const Buffers& buffers, char* scratch)
      : step_(step),
        plan_(plan),
        batch_{reinterpret_cast<Words*>(scratch)},
        sums_{reinterpret_cast<float*>(scratch + buffers.batch)},
        panels_(reinterpret_cast<Words*>(scratch + buffers.batch + buffers.sums)),
        weights_(step.weights, scratch + buffers.total() - buffers.scales, buffers.scales) {}

  void run(const Task& task) {
    if (task.first_row != staged_row_) stage(task);
    for (BlockWalk next(task, plan_, method_, step_.weights.inputs); !next.done();) {
      const BlockWalk walk = next;
      next.advance();
      multiply(walk, next);
      if (next.strip().first != walk.strip().first) finish_strip(task, walk.strip());
    }
  }

 private:
  void stage(const Task& task) {
    staged_row_ = task.first_row;
    method_ = plan_.method(task.rows);
    batch_.rows = task.rows;
    batch_.group = method_.group;
    batch_.vectors = round_up(step_.weights.inputs, method_.chunk) / (method_.depth * kLanes);
    sums_.stride = Buffers::sums_stride(plan_, method_);
    for (int64_t first = 0; first < task.rows; first += kStagedRows) {
      const int64_t count = smaller(kStagedRows, task.rows - first);
      Row rows[kStagedRows];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = task.first_row + first + i;
        rows[i] = Row(step_.in, step_.slots != nullptr ? step_.slots[row] / step_.top_k : row);
      }
      method_.stage(rows, first, count, batch_);
    }
  }

  void multiply(const BlockWalk& walk, const BlockWalk& next) {
    if (step_.weights.inputs == 0) {
      memset(sums_.data, 0, batch_.rows * sums_.stride * sizeof(float));
      return;
    }
    // Even an empty one has an address, since null would cost a walk of the page tables for each request.
    const Rectangle upcoming = !next.done() && plan_.has_chunks() ? weights_.codes(next.block())
                                                                  : Rectangle{weights_.codes(walk.block()).data};
    method_.multiply(
        {weights_, batch_, walk.block(), {sums_.at(0, walk.sums_column()), sums_.stride}, panels_, upcoming});
  }

  void finish_strip(const Task& task, Range strip) const {
    const int64_t outputs_per_column = step_.gated() && step_.interleaved ? 2 : 1;
    for (int64_t i = 0; i < task.rows; ++i) {
      const int64_t row = task.first_row + i;
      const auto half_of_sums = [&](int half) { return Row(sums_.at(i, half * method_.strip_outputs), strip.size); };
      for (int half = 0; half < plan_.halves(); ++half) {
        const Row sums = half_of_sums(half);
        const int64_t first = half * plan_.span() + strip.first;
        if (step_.bias) {
          const Row bias = Row(step_.bias, task.expert).part(first, strip.size);
          for (int64_t column = 0; column < strip.size; column += kLanes)
            sums.set(column, sums.get(column) + bias.get(column));
        }
        if (step_.preactivations) convert(sums, Row(step_.preactivations, row).part(first, strip.size));
      }

      const Row out = Row(step_.out, row).part(strip.first / outputs_per_column, strip.size / outputs_per_column);
      if (step_.activated) {
        activate_row(step_.activation, step_.interleaved, half_of_sums(0), half_of_sums(plan_.halves() - 1), out);
      } else {
        convert(half_of_sums(0), out);
      }
    }
  }

  const Gemm& step_;
  const Plan& plan_;
  Batch batch_;
  Sums sums_;
  Words* panels_;
  StoredWeights weights_;
  Method method_;
  int64_t staged_row_ = -1;
};

}  // namespace

void gemm(Run& run, const Gemm& step) {
  const Plan plan(step);
  const Buffers buffers(step, plan);
  const Scratch scratch = take_scratch(run, buffers.total());
  if (scratch.dry()) return;

  Schedule schedule(step.offsets, step.experts, plan.most_rows(), plan.span(), plan.granule());
#pragma omp parallel if (worth_threads(plan.most_rows() * step.weights.outputs * step.weights.inputs / 8))
  {
    [[maybe_unused]] const TileRegisters tiles;
    Worker worker(step, plan, buffers, scratch.mine<char>());
    for (Task task; schedule.take(task);) worker.run(task);
  }
}

}  // namespace moesaic::cpu::MOESAIC_ISA
