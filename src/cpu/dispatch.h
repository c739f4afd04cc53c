// The steps of expert parallelism, which are the same for every instruction set.
#pragma once

#include "core/dispatch.h"
#include "core/run.h"

namespace moesaic::cpu {

void address(const Run& run, const Address& step);
void pack(const Run& run, const Pack& step);

}  // namespace moesaic::cpu
