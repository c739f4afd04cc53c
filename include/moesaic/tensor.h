// Non-owning views of the caller's memory.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace moesaic {

enum class DType : std::uint8_t {
  kNone,  // marks an optional tensor that was left out
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// Strides count elements. Inputs may have any strides that are not negative.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kNone;
  Device device = {};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape = {};
  std::array<std::int64_t, kMaxRank> strides = {};

  explicit operator bool() const { return dtype != DType::kNone; }

  // The same memory with the last two axes swapped.
  [[nodiscard]] Tensor transposed() const;
};

// A view of densely packed, row-major memory.
Tensor view(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {});

}  // namespace moesaic
