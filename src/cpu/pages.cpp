#include "cpu/pages.h"

#include <sys/mman.h>

#include <span>

#include "cpu/threads.h"

namespace moesaic::cpu {
namespace {

constexpr int64_t kHugePage = int64_t{1} << 21;
constexpr int64_t kFewestPages = 8;  // allocators tend to keep smaller blocks for the next call

// Returns the pages that the advice covers. It is given only for a stack without gaps, and stays within it.
std::span<char> advise([[maybe_unused]] const Stack& stack, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  const Matrix& matrix = stack.first;
  const int64_t size = matrix.rows * matrix.columns;
  if (size == 0 || matrix.index(matrix.rows - 1, matrix.columns - 1) + 1 != size) return {};
  if (count > 1 && stack.stride != size) return {};
  const int64_t skipped = -reinterpret_cast<intptr_t>(matrix.data) & (kHugePage - 1);
  const int64_t pages = (count * size * element_size(matrix.dtype) - skipped) / kHugePage;
  if (pages < kFewestPages) return {};
  const std::span<char> memory(static_cast<char*>(matrix.data) + skipped, pages * kHugePage);
  if (madvise(memory.data(), memory.size(), MADV_HUGEPAGE) == 0) return memory;
#endif
  return {};
}

}  // namespace

void prefer_huge_pages(const Stack& stack, int64_t count) { advise(stack, count); }

void prepare_shared_rows(const Matrix& matrix, int64_t rows) {
  Stack used{matrix};
  used.first.rows = rows;
  const std::span<char> memory = advise(used, 1);
  parallel_for(std::ssize(memory) / kHugePage, kHugePage, [&](int64_t page) { memory[page * kHugePage] = 0; });
}

}  // namespace moesaic::cpu
