#include "cpu/dispatch.h"

#include <algorithm>

#include "core/steps.h"
#include "cpu/indices.h"
#include "cpu/threads.h"

namespace moesaic::cpu {

void address(const Run& run, const Address& step) {
  if (run.dry()) return;
  const int64_t top_k = step.ids.columns;
  parallel_for(step.ids.rows, top_k * top_k, [&](int64_t token) {
    for (int64_t choice = 0; choice < top_k; ++choice) step.out[token * top_k + choice] = step.of(token, choice);
  });
  const int64_t slots = step.ids.rows * top_k;
  if (const int64_t slot = std::find(step.out, step.out + slots, kInvalidRow) - step.out; slot < slots) {
    run.fail("ids[", slot / top_k, ", ", slot % top_k, "] is ", step.ids.int_at(slot / top_k, slot % top_k),
             ", expected -1 or an expert in [0, ", step.placement.table.rows, ") on one of ", step.ranks, " ranks.");
  }
}

void pack(const Run& run, const Pack& step) {
  if (run.dry()) return;
  check_row_map(run, {.rows = step.out, .row_map = step.row_map});
  const auto words = static_cast<int32_t>(step.out.columns);
  const int size = element_size(step.x.dtype);
  const auto plain_words = static_cast<int32_t>(step.x.column_stride == 1 ? step.x.columns * size / 4 : 0);
  parallel_for(step.x.rows, step.row_map.columns * words, [&](int64_t token) {
    const char* source = static_cast<const char*>(step.x.data) + token * step.x.row_stride * size;
    for (int64_t choice = 0; choice < step.row_map.columns; ++choice) {
      const int64_t row = step.row_map.int_at(token, choice);
      if (row < 0) continue;
      auto* out = step.out.row<uint32_t>(row);
      std::copy_n(source, 4 * int64_t{plain_words}, reinterpret_cast<char*>(out));
      for (int32_t index = plain_words; index < words; ++index) out[index] = step.word(token, choice, index);
    }
  });
  if (step.capacity == 0) return;
  parallel_for(step.out.rows, words, [&](int64_t row) {
    if (!step.is_vacant(row)) return;
    auto* out = step.out.row<uint32_t>(row);
    std::fill_n(out, step.ids_at, 0);
    for (int32_t index = step.ids_at; index < words; ++index) out[index] = step.vacant_word(index);
  });
}

}  // namespace moesaic::cpu
