// Test memory on either device, with a guard band on both sides of each allocation.
#pragma once

#include <memory>
#include <vector>

#include "moesaic/tensor.h"

namespace moesaic::test {

using Shape = std::initializer_list<std::int64_t>;

class Arena {
 public:
  explicit Arena(DeviceType device) : device_{device} {}

  void* allocate(std::size_t bytes, unsigned char filling);
  // A dense tensor of fp32, bf16 or int32, with every bit set: NaN, or -1.
  Tensor tensor(DType dtype, Shape shape);

  [[nodiscard]] bool bands_are_intact() const;

 private:
  struct Block {
    std::shared_ptr<unsigned char> memory;
    std::size_t bytes;
  };

  Device device_;
  std::vector<Block> blocks_;
};

// The elements of a dense tensor. bf16 values must need no rounding. Both wait for the default stream.
std::vector<double> read(const Tensor& tensor);
void write(const Tensor& tensor, const std::vector<double>& values);
std::size_t count(const Tensor& tensor);

}  // namespace moesaic::test
