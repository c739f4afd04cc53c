// Shares out a grouped product among threads.
#pragma once

#include <omp.h>

#include "core/scalar.h"

namespace moesaic::cpu {

// A range of outputs for a batch of one expert's rows.
struct Task {
  int32_t expert = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_output = 0;
  int64_t outputs = 0;
};

// Cuts each expert's rows into equal batches of at most `most_rows`, whatever the number of threads.
// Hands out their outputs in order, in multiples of `granule` that shrink as the work runs out: long
// tasks stream well, and short ones let the threads finish together.
class Schedule {
 public:
  Schedule(const int32_t* offsets, int32_t experts, int64_t most_rows, int64_t outputs, int64_t granule);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  ~Schedule();

  // Any thread of the team may call this. Returns false when nothing is left.
  bool take(Task& task);

 private:
  void start_next_batch();

  const int32_t* offsets_;
  int64_t most_rows_;
  int64_t outputs_;
  int64_t granule_;
  int64_t cost_left_ = 0;
  Task rest_;          // of the current batch
  omp_lock_t lock_{};  // spins, where a std::mutex would sleep
};

}  // namespace moesaic::cpu
