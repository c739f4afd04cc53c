// The steps of expert parallelism, and their logic for one slot or one word. See moesaic/dispatch.h.
#pragma once

#include "core/matrix.h"
#include "moesaic/dispatch.h"

namespace moesaic {

struct Placement {
  Matrix table;  // int32 [E, 2]

  [[nodiscard]] MOESAIC_INLINE bool has(int64_t id) const { return id >= 0 && id < table.rows; }
  // -1 for an id that is no expert.
  [[nodiscard]] MOESAIC_INLINE int32_t rank(int64_t id) const { return has(id) ? *table.row<int32_t>(id) : -1; }
  [[nodiscard]] MOESAIC_INLINE int32_t local_id(int64_t id) const {
    return table.row<int32_t>(id)[table.column_stride];
  }
};

// Finds where each slot sends its token: a rank or, with a capacity, a row. On CPU an invalid id is an error.
struct Address {
  Matrix ids;  // [T, k]
  Placement placement;
  int32_t ranks = 0;
  int32_t capacity = 0;
  int32_t* out = nullptr;  // [T * k]

  [[nodiscard]] MOESAIC_INLINE int32_t of(int64_t token, int64_t choice) const {
    const int64_t id = ids.int_at(token, choice);
    if (id == -1) return kNoRow;
    const int32_t rank = placement.rank(id);
    if (rank < 0 || rank >= ranks) return kInvalidRow;
    bool sent = false;
    for (int64_t earlier = 0; earlier < choice; ++earlier) sent |= placement.rank(ids.int_at(token, earlier)) == rank;
    if (sent) return kNoRow;
    return capacity == 0 ? rank : rank * capacity + static_cast<int32_t>(token);
  }
};

// A row is built in 32-bit words. A map entry past the last row is an error on CPU; a GPU skips it, and
// the Combine step then makes that token NaN.
struct Pack {
  Matrix x;
  Matrix scales;
  Matrix ids;
  Matrix weights;
  Placement placement;
  Matrix row_map;
  int32_t capacity = 0;
  int32_t scales_at = 0;  // the first word of each part
  int32_t ids_at = 0;
  int32_t weights_at = 0;
  Matrix out;  // int32 [rows, words], dense

  // Word `index` of the row that this slot maps to.
  [[nodiscard]] MOESAIC_INLINE uint32_t word(int64_t token, int64_t choice, int32_t index) const {
    if (index < scales_at) return raw_word(x, token, index);
    if (index < ids_at) return raw_word(scales, token, index - scales_at);
    const bool is_id = index < weights_at;
    const int32_t slot = index - (is_id ? ids_at : weights_at);
    if (slot >= (is_id ? ids : weights).columns) return 0;
    const int64_t id = ids.int_at(token, slot);
    const bool here = placement.has(id) && placement.rank(id) == placement.rank(ids.int_at(token, choice));
    if (is_id) return here ? placement.local_id(id) : kNoRow;
    return here ? bit_cast<uint32_t>(weights.at(token, slot)) : 0;
  }

  // Under a capacity, whether this row holds no token, and what it holds then.
  [[nodiscard]] MOESAIC_INLINE bool is_vacant(int64_t row) const {
    const int64_t token = row % capacity;
    if (token >= x.rows) return true;
    bool taken = false;
    for (int64_t choice = 0; choice < row_map.columns; ++choice) taken |= row_map.int_at(token, choice) == row;
    return !taken;
  }
  [[nodiscard]] MOESAIC_INLINE uint32_t vacant_word(int32_t index) const {
    return index >= ids_at && index < ids_at + ids.columns ? kNoRow : 0;
  }

 private:
  // Four bytes of a row as if it were contiguous, with zeros past its end.
  static MOESAIC_INLINE uint32_t raw_word(const Matrix& matrix, int64_t row, int32_t index) {
    const int size = element_size(matrix.dtype);
    const auto* bytes = static_cast<const uint8_t*>(matrix.data);
    if (matrix.has_vectors_of(4)) {
      const auto* words = reinterpret_cast<const uint32_t*>(bytes + row * matrix.row_stride * size);
      uint32_t value = 0;
      if (4 * int64_t{index} < matrix.columns * size) memcpy(&value, __builtin_assume_aligned(words + index, 4), 4);
      return value;
    }
    uint32_t value = 0;
    for (int32_t i = 0; i < 4; ++i) {
      const int32_t byte = 4 * index + i;
      if (byte / size >= matrix.columns) break;
      value |= uint32_t{bytes[matrix.index(row, byte / size) * size + byte % size]} << 8 * i;
    }
    return value;
  }
};

}  // namespace moesaic
