#include "cpu/indices.h"

#include <algorithm>

#include "cpu/threads.h"

namespace moesaic::cpu {
namespace {

// Calls visit(token, choice, value) for each slot, in order.
template <class Visit>
void for_each_slot(const Matrix& indices, const Visit& visit) {
  for (int64_t token = 0; token < indices.rows; ++token) {
    for (int64_t choice = 0; choice < indices.columns; ++choice) visit(token, choice, indices.int_at(token, choice));
  }
}

void check_ids(const Run& run, const Matrix& ids, int64_t experts) {
  for_each_slot(ids, [&](int64_t token, int64_t choice, int64_t id) {
    if (id < -1 || id >= experts) {
      run.fail("ids[", token, ", ", choice, "] is ", id, ", expected -1 or an expert in [0, ", experts, ").");
    }
  });
}

char* address(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<char*>(matrix.data) + matrix.index(row, column) * element_size(matrix.dtype);
}

void zero_row(const Matrix& matrix, int64_t row) {
  const int size = element_size(matrix.dtype);
  if (matrix.column_stride == 1) {
    std::fill_n(address(matrix, row, 0), matrix.columns * size, 0);
  } else {
    for (int64_t column = 0; column < matrix.columns; ++column) std::fill_n(address(matrix, row, column), size, 0);
  }
}

}  // namespace

void check_given_ids(const Run& run, const Route& step) {
  if (step.given_ids) check_ids(run, step.given_ids, step.logits.columns);
}

void check_row_map(const Run& run, const Combine& step) {
  for_each_slot(step.row_map, [&](int64_t token, int64_t choice, int64_t row) {
    if (row >= kNoRow ? row >= step.rows.rows : row != kIdentityRow || !step.identity) {
      run.fail("row_map[", token, ", ", choice, "] is ", row, ", expected -1 or a row in [0, ", step.rows.rows, ").");
    }
  });
}

void sort(Run& run, const Sort& step) {
  const int32_t experts = step.experts.local;
  auto* next_row = run.take<int32_t>(experts);
  if (run.dry()) return;
  check_ids(run, step.ids, step.experts.total);

  int32_t* counts = step.counts != nullptr ? step.counts : next_row;
  std::fill_n(counts, experts, 0);
  for_each_slot(step.ids, [&](int64_t token, int64_t choice, int64_t id) {
    const int32_t expert = step.experts.classify(id);
    step.row_map[token * step.ids.columns + choice] = expert;
    if (expert >= 0) ++counts[expert];
  });

  step.offsets[0] = 0;
  for (int32_t expert = 0; expert < experts; ++expert) {
    step.offsets[expert + 1] =
        static_cast<int32_t>(round_up(int64_t{step.offsets[expert]} + counts[expert], step.pad_to));
    next_row[expert] = step.offsets[expert];
  }

  std::fill_n(step.slots, step.rows, -1);
  for (int32_t slot = 0; slot < step.ids.rows * step.ids.columns; ++slot) {
    int32_t& entry = step.row_map[slot];
    if (entry < 0) continue;
    entry = next_row[entry]++;
    step.slots[entry] = slot;
  }
}

void delimit(const Run& run, const Delimit& step) {
  const int64_t rows = step.out.rows;
  int64_t end = 0;
  step.offsets[0] = 0;
  for (int64_t group = 0; group < step.sizes.columns; ++group) {
    const int64_t value = step.sizes.int_at(0, group);
    const int64_t least = step.ends ? end : 0;
    const int64_t most = step.ends ? rows : rows - end;
    if (value < least || value > most) {
      run.fail(step.ends ? "offs[" : "counts[", group, "] is ", value, ", expected ", least, " to ", most,
               ": the groups must follow each other within the ", rows, " rows.");
    }
    end = step.ends ? value : end + value;
    step.offsets[group + 1] = static_cast<int32_t>(end);
  }
  parallel_for(rows - end, step.out.columns, [&](int64_t row) { zero_row(step.out, end + row); });
}

// Goes by token, so that each input row comes from memory once.
void copy_rows(const Spread& step) {
  const int size = element_size(step.in.dtype);
  const int64_t columns = step.out.columns;
  parallel_for(step.in.rows, step.top_k * columns, [&](int64_t token) {
    for (int32_t choice = 0; choice < step.top_k; ++choice) {
      const int32_t row = step.row_map[token * step.top_k + choice];
      if (row < 0) continue;
      if (step.per_slot) {
        std::copy_n(address(step.in, token, choice), size, address(step.out, row, 0));
      } else if (step.in.column_stride == 1) {
        std::copy_n(address(step.in, token, 0), columns * size, address(step.out, row, 0));
      } else {
        for (int64_t i = 0; i < columns; ++i) std::copy_n(address(step.in, token, i), size, address(step.out, row, i));
      }
    }
  });
}

void zero_unused_rows(const Spread& step) {
  parallel_for(step.out.rows, step.out.columns, [&](int64_t row) {
    if (step.slots[row] < 0) zero_row(step.out, row);
  });
}

}  // namespace moesaic::cpu
