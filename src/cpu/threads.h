// OpenMP threads, which are PyTorch's own when it is loaded. Work is split so that no sum depends on
// their number. A body must not throw.
#pragma once

#include <omp.h>

#include "cpu/kernels.h"

namespace moesaic::cpu {

// Uninitialised memory for each thread of a parallel region.
struct Scratch {
  char* base;  // null in a dry run
  size_t stride;

  [[nodiscard]] MOESAIC_INLINE bool dry() const { return base == nullptr; }

  template <class Element>
  [[nodiscard]] MOESAIC_INLINE Element* mine() const {
    return reinterpret_cast<Element*>(base + omp_get_thread_num() * stride);
  }
};

Scratch take_scratch(Run& run, int64_t bytes_per_thread);

// Whether touching this many elements takes longer than starting the threads.
MOESAIC_INLINE bool worth_threads(int64_t elements) { return elements >= 32768; }

// Calls body(i) for each i below `count`. One call touches about `elements` elements.
template <class Body>
void parallel_for(int64_t count, int64_t elements, const Body& body) {
#pragma omp parallel for schedule(static) if (count > 1 && worth_threads(count * elements))
  for (int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace moesaic::cpu
