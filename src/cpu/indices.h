// The steps that only check, count and copy, and so are the same for every instruction set.
#pragma once

#include "core/run.h"
#include "core/steps.h"

namespace moesaic::cpu {

void check_given_ids(const Run& run, const Route& step);
void check_row_map(const Run& run, const Combine& step);

void sort(Run& run, const Sort& step);
void delimit(const Run& run, const Delimit& step);

// The two halves of a Spread without factors.
void copy_rows(const Spread& step);
void zero_unused_rows(const Spread& step);

}  // namespace moesaic::cpu
