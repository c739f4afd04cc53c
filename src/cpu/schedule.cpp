#include "cpu/schedule.h"

#include <algorithm>

namespace moesaic::cpu {
namespace {

// Fetching a weight takes about as long as using it for this many rows.
constexpr int64_t kFetchCost = 16;

}  // namespace

Schedule::Schedule(const int32_t* offsets, int32_t experts, int64_t most_rows, int64_t outputs, int64_t granule)
    : offsets_(offsets), most_rows_(most_rows), outputs_(outputs), granule_(granule), rest_{.first_row = offsets[0]} {
  for (int32_t expert = 0; expert < experts; ++expert) {
    const int64_t rows = offsets[expert + 1] - offsets[expert];
    cost_left_ += (rows + ceil_div(rows, most_rows) * kFetchCost) * outputs;
  }
  omp_init_lock(&lock_);
}

Schedule::~Schedule() { omp_destroy_lock(&lock_); }

void Schedule::start_next_batch() {
  rest_.first_row += rest_.rows;
  while (offsets_[rest_.expert + 1] == rest_.first_row) ++rest_.expert;
  const int64_t rows_left = offsets_[rest_.expert + 1] - rest_.first_row;
  rest_.rows = ceil_div(rows_left, ceil_div(rows_left, most_rows_));
  rest_.first_output = 0;
  rest_.outputs = outputs_;
}

bool Schedule::take(Task& task) {
  const int64_t shares = int64_t{2} * omp_get_num_threads();
  omp_set_lock(&lock_);
  const bool found = cost_left_ > 0;
  if (found) {
    if (rest_.outputs == 0) start_next_batch();
    const int64_t cost_per_output = rest_.rows + kFetchCost;
    task = rest_;
    task.outputs = std::min(rest_.outputs, round_up(ceil_div(cost_left_, shares * cost_per_output), granule_));
    rest_.first_output += task.outputs;
    rest_.outputs -= task.outputs;
    cost_left_ -= task.outputs * cost_per_output;
  }
  omp_unset_lock(&lock_);
  return found;
}

}  // namespace moesaic::cpu
