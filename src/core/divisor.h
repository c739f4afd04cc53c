// Division by a number that is known before a kernel starts, as a multiplication and a shift.
#pragma once

#include <bit>

#include "core/scalar.h"

namespace moesaic {

// Exact for divisors from 1 and dividends from 0, both below 2^31.
class Divisor {
 public:
  Divisor() = default;
  constexpr explicit Divisor(uint32_t value)
      : shift_(31 + std::bit_width(value - 1)),
        factor_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value))) {}

  friend MOESAIC_INLINE int32_t operator/(int32_t dividend, Divisor by) {
    return static_cast<int32_t>(uint64_t{by.factor_} * static_cast<uint32_t>(dividend) >> by.shift_);
  }

 private:
  uint32_t shift_ = 0;
  uint32_t factor_ = 1;
};

}  // namespace moesaic
