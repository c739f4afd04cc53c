#include "core/divisor.h"

#include <gtest/gtest.h>

#include <limits>
#include <vector>

namespace moesaic {
namespace {

// A rounded reciprocal errs first just below a multiple of the divisor, and most for the largest dividends.
TEST(Divisor, IsExactAroundMultiples) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  std::vector<int64_t> divisors = {kLargest};
  for (int64_t value = 1; value <= 3000; ++value) divisors.push_back(value);
  for (int bits = 12; bits < 31; ++bits) {
    for (const int offset : {-1, 0, 1, 1234}) divisors.push_back((int64_t{1} << bits) + offset);
  }
  for (const int64_t value : divisors) {
    const int64_t last = kLargest / value * value;
    for (const int64_t dividend : {int64_t{0}, value - 1, value, last - 1, last, kLargest}) {
      ASSERT_EQ(static_cast<int32_t>(dividend) / Divisor(value), dividend / value) << dividend << " / " << value;
    }
  }
}

}  // namespace
}  // namespace moesaic
