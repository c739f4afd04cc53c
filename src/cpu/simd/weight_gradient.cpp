// The gradient of weights. A thread takes one block of one expert's matrix at a time, and goes through
// that expert's rows in order:
//
//   left rows  --gather, turn--> batch  --+
//                                         +--PanelKernel--> the block's fp32 sums --> out
//   right rows --gather-------> panels --+
#include "cpu/simd/panel_kernels.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {
namespace {

constexpr int64_t kBlockRows = 192;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kSumsStride = kBlockColumns + 16;  // the extra cache line spreads the rows over the cache's sets
constexpr int64_t kPassWords = 128;                  // of the rows that are summed over
constexpr int64_t kBlocksInARun = 64;

struct Buffers {
  Words batch[kBlockRows * kPassWords / kLanes];
  Words panels[kBlockColumns * kPassWords / kLanes];
  float sums[kBlockRows * kSumsStride];
};

template <class Arithmetic>
class GradientBlock {
 public:
  GradientBlock(const WeightGradient& step, Range rows, Range columns, Buffers& buffers)
      : step_(step), rows_(rows), columns_(columns), buffers_(buffers), sums_{buffers.sums, kSumsStride} {}

  void compute(int32_t expert) {
    const int64_t begin = step_.offsets[expert];
    end_ = step_.offsets[expert + 1];
    if (begin == end_ && step_.accumulate) return;
    for (int64_t first = begin; first < end_; first += kPassWords * kDepth) {
      const int64_t words = smaller(kPassWords, ceil_div(end_ - first, kDepth));
      const Batch batch{buffers_.batch, rows_.size, Kernel::kRows, ceil_div(words, kLanes)};
      stage_left(first, batch);
      stage_right(first, batch.vectors * kLanes);
      multiply(batch, words, first > begin);
    }
    write(step_.out[expert], begin == end_);
  }

 private:
  using Kernel = PanelKernel<Arithmetic>;
  static constexpr int kDepth = Arithmetic::kDepth;
  static_assert(kBlockRows % Kernel::kRows == 0 && kBlockRows % (2 * kLanes) == 0 &&
                kBlockColumns % Kernel::kOutputs == 0);

  // The rows that share one word. Those past the expert's last are empty, and so read as zero.
  struct WordRows {
    Row first;
    Row last;

    // Two vectors of columns.
    MOESAIC_INLINE void get(int64_t column, Words (&out)[2]) const {
      if (kDepth == 2 && first.is_dense(DType::kBFloat16))
        return pair_up(first.get_bits(column), last.get_bits(column), out);
      MOESAIC_UNROLL
      for (int64_t i = 0; i < 2; ++i) {
        const auto read = [at = column + i * kLanes](const Row& row) {
          return at < row.size() ? row.get(at) : Floats{};
        };
        out[i] = Arithmetic::operand({read(first), kDepth > 1 ? read(last) : Floats{}}, 0);
      }
    }
  };

  [[nodiscard]] WordRows word_rows(const RowSource& source, int64_t first, Range columns) const {
    const auto row = [&](int64_t r) {
      return Row(source.matrix, source.source(smaller(r, end_ - 1))).part(columns.first, r < end_ ? columns.size : 0);
    };
    return {row(first), row(first + kDepth - 1)};
  }

  // Batch::at(), without its division at run time.
  static MOESAIC_INLINE Words* at(Batch batch, int64_t row, int64_t vector) {
    batch.group = Kernel::kRows;
    return batch.at(row, vector);
  }

  void stage_left(int64_t first, const Batch& batch) const {
    for (int64_t vector = 0; vector < batch.vectors; ++vector) {
      WordRows rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = word_rows(step_.left, first + (vector * kLanes + i) * kDepth, rows_);
      for (int64_t column = 0; column < rows_.size; column += 2 * kLanes) {
        Words pairs[kLanes][2];
        for (int i = 0; i < kLanes; ++i) rows[i].get(column, pairs[i]);
#pragma GCC unroll 1
        for (int64_t half = 0; half < 2; ++half) {
          Words square[kLanes];
          MOESAIC_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = pairs[i][half];
          transpose(square);
          MOESAIC_UNROLL
          for (int i = 0; i < kLanes; ++i) *at(batch, column + half * kLanes + i, vector) = square[i];
        }
      }
    }
  }

  [[nodiscard]] Words* panel(int64_t column, int64_t words) const { return buffers_.panels + column / kLanes * words; }

  void stage_right(int64_t first, int64_t words) const {
    for (int64_t word = 0; word < words; ++word) {
      const WordRows rows = word_rows(step_.right, first + word * kDepth, columns_);
      for (int64_t column = 0; column < columns_.size; column += Kernel::kOutputs) {
        Words* operands = panel(column, words) + word * Kernel::kVectors;
        MOESAIC_UNROLL
        for (int64_t i = 0; i < Kernel::kVectors; i += 2) {
          Words pair[2];
          rows.get(column + i * kLanes, pair);
          operands[i] = pair[0];
          operands[i + 1] = pair[1];
        }
      }
    }
  }

  void multiply(const Batch& batch, int64_t words, bool accumulate) const {
    Prefetcher idle({}, 1);
    for (int64_t column = 0; column < columns_.size; column += Kernel::kOutputs) {
      for (int64_t row = 0; row < batch.rows; row += Kernel::kRows) {
        const Sums tile{sums_.at(row, column), kSumsStride};
        Kernel::multiply(batch.rows - row,
                         {at(batch, row, 0), panel(column, batch.vectors * kLanes), words, tile, accumulate}, idle);
      }
    }
  }

  void write(const Matrix& matrix, bool empty) const {
    if (empty) memset(sums_.data, 0, kBlockColumns * sizeof(float));
    for (int64_t row = 0; row < rows_.size; ++row) {
      const Row out = Row(matrix, rows_.first + row).part(columns_.first, columns_.size);
      const Row sums(sums_.at(empty ? 0 : row, 0), out.size());
      for (int64_t column = 0; step_.accumulate && column < out.size(); column += kLanes)
        sums.set(column, out.get(column) + sums.get(column));
      convert(sums, out);
    }
  }

  const WeightGradient& step_;
  Range rows_;
  Range columns_;
  Buffers& buffers_;
  Sums sums_;
  int64_t end_ = 0;
};

template <class Arithmetic>
void compute_blocks(const WeightGradient& step, const Scratch& scratch) {
  const Matrix& out = step.out.first;
  const int64_t across = ceil_div(out.columns, kBlockColumns);
  const int64_t blocks = ceil_div(out.rows, kBlockRows) * across;
#pragma omp parallel if (worth_threads(out.rows * out.columns * (step.experts + step.offsets[step.experts] / 8)))
  {
    [[maybe_unused]] const TileRegisters tiles;
    // Threads that fault in the same huge page would each clear it.
    const int64_t run = larger(1, smaller(kBlocksInARun, step.experts * blocks / (int64_t{8} * omp_get_num_threads())));
#pragma omp for schedule(dynamic, run)
    for (int64_t task = 0; task < step.experts * blocks; ++task) {
      const int64_t row = task % blocks / across * kBlockRows;
      const int64_t column = task % across * kBlockColumns;
      GradientBlock<Arithmetic> block(step, {row, smaller(kBlockRows, out.rows - row)},
                                      {column, smaller(kBlockColumns, out.columns - column)}, *scratch.mine<Buffers>());
      block.compute(static_cast<int32_t>(task / blocks));
    }
  }
}

}  // namespace

void weight_gradient(Run& run, const WeightGradient& step) {
  const Scratch scratch = take_scratch(run, sizeof(Buffers));
  if (scratch.dry()) return;
#ifdef __AVX512BF16__
  if (step.left.matrix.dtype == DType::kBFloat16) return compute_blocks<Bf16Arithmetic>(step, scratch);
#endif
  compute_blocks<Fp32Arithmetic>(step, scratch);
}

}  // namespace moesaic::cpu::MOESAIC_ISA
