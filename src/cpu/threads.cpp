#include "cpu/threads.h"

#include "core/run.h"

namespace moesaic::cpu {

Scratch take_scratch(Run& run, int64_t bytes_per_thread) {
  const int64_t stride = round_up(bytes_per_thread + 1, Run::kAlignment);
  const Matrix memory = run.take(DType::kUInt8, omp_get_max_threads(), stride);
  return {run.dry() ? nullptr : memory.row<char>(0), static_cast<size_t>(stride)};
}

}  // namespace moesaic::cpu
