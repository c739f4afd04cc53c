// One call of an operator: its stream, its workspace, and its name for errors.
#pragma once

#include <sstream>
#include <stdexcept>

#include "core/matrix.h"

namespace moesaic {

// workspace_size() makes a dry run of the operator's own code, in which take() only counts and no
// kernel runs. The size and the layout of a workspace therefore cannot disagree.
class Run {
 public:
  static constexpr size_t kAlignment = 256;

  // A dry run.
  Run(const char* op, int device) : op_(op), device_(device) {}
  Run(const char* op, int device, void* stream, void* workspace)
      : op_(op),
        device_(device),
        dry_(false),
        stream_(stream),
        base_(round_up(reinterpret_cast<std::uintptr_t>(workspace), kAlignment)) {}

  [[nodiscard]] bool dry() const { return dry_; }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_; }
  [[nodiscard]] size_t workspace_needed() const { return used_ == 0 ? 0 : used_ + kAlignment; }

  // Uninitialised memory that lasts to the end of the call.
  template <class Element>
  Element* take(int64_t count) {
    return static_cast<Element*>(take_bytes(count, sizeof(Element)));
  }
  Matrix take(DType dtype, int64_t rows, int64_t columns) {
    return dense(take_bytes(rows, columns * element_size(dtype)), dtype, rows, columns);
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    ((message << "moesaic." << op_ << ": ") << ... << parts);
    throw std::invalid_argument(message.str());
  }

 private:
  void* take_bytes(size_t count, size_t size) {
    constexpr size_t kMostBytes = size_t{1} << 56;
    if (size != 0 && count > kMostBytes / size) fail("these sizes need a workspace of more than 2^56 bytes.");
    const std::uintptr_t address = base_ + used_;
    used_ += round_up(count * size, kAlignment);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): a dry run has no memory
  }

  const char* op_;
  int device_;
  bool dry_ = true;
  void* stream_ = nullptr;
  std::uintptr_t base_ = kAlignment;
  size_t used_ = 0;
};

}  // namespace moesaic
