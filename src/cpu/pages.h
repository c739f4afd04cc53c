// Large outputs and workspaces usually come straight from the system. Faulting them in 4 KB at a time
// takes several times as long as writing them.
#pragma once

#include "core/matrix.h"

namespace moesaic::cpu {

// Asks Linux to back what is about to be written with huge pages. Contents stay as they are, and a
// refusal costs only speed.
void prefer_huge_pages(const Stack& stack, int64_t count);
inline void prefer_huge_pages(const Matrix& matrix) { prefer_huge_pages(Stack{matrix}, 1); }

// The same for rows that all threads write at once, and that would each clear the same page. Here they
// first fault in one page each.
void prepare_shared_rows(const Matrix& matrix, int64_t rows);

}  // namespace moesaic::cpu
