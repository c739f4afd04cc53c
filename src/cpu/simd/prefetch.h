// Fetches the next block of weights while the present one is multiplied.
#pragma once

#include "cpu/simd/vector.h"

namespace moesaic::cpu::MOESAIC_ISA {

// Into the second cache. The address need not be valid.
MOESAIC_INLINE void prefetch_line(const char* address) { __builtin_prefetch(address, 0, 2); }

// Rows of bytes, `stride` apart.
struct Rectangle {
  const char* data = nullptr;
  int64_t rows = 0;
  int64_t bytes = 0;
  int64_t stride = 0;
};

// Walks a rectangle in a given number of steps. Spread evenly over the arithmetic, the requests keep
// memory busy without filling the core's queue of misses. A hot loop should work on a local copy.
class Prefetcher {
 public:
  Prefetcher(Rectangle area, int64_t steps) {
    if (area.stride == area.bytes) area = {area.data, 1, area.rows * area.bytes, 0};
    next_ = area.data;
    const auto misalignment =
        static_cast<int64_t>(area.stride % kLine == 0 ? reinterpret_cast<uintptr_t>(next_) % kLine : kLine - 1);
    row_lines_ = left_in_row_ = ceil_div(area.bytes + misalignment, kLine);
    gap_ = area.stride - row_lines_ * kLine;
    left_ = area.bytes == 0 ? 0 : area.rows * row_lines_;
    pace_ = ceil_div(left_, larger(steps, 1));
  }

  MOESAIC_INLINE void step() {
    for (int64_t count = smaller(pace_, left_); count > 0; --count, --left_) {
      prefetch_line(next_);
      next_ += kLine;
      if (--left_in_row_ == 0) {
        next_ += gap_;
        left_in_row_ = row_lines_;
      }
    }
  }

 private:
  static constexpr int64_t kLine = 64;

  const char* next_;
  int64_t row_lines_;
  int64_t left_in_row_;
  int64_t gap_;
  int64_t left_;
  int64_t pace_;
};

}  // namespace moesaic::cpu::MOESAIC_ISA
