#include "arena.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <stdexcept>

#ifdef MOESAIC_WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace moesaic::test {
namespace {

constexpr std::size_t kBand = 4096;
constexpr unsigned char kBandByte = 0xff;  // reads as NaN, should a kernel use it

std::shared_ptr<unsigned char> allocate_on([[maybe_unused]] DeviceType device, std::size_t bytes) {
#ifdef MOESAIC_WITH_CUDA
  if (device == DeviceType::kCuda) {
    unsigned char* memory = nullptr;
    if (cudaMallocManaged(&memory, bytes) != cudaSuccess) throw std::bad_alloc();
    return {memory, cudaFree};
  }
#endif
  return {new unsigned char[bytes], std::default_delete<unsigned char[]>()};
}

}  // namespace

void* Arena::allocate(std::size_t bytes, unsigned char filling) {
  unsigned char* memory = blocks_.emplace_back(Block{allocate_on(device_.type, bytes + 2 * kBand), bytes}).memory.get();
  std::fill_n(memory, bytes + 2 * kBand, kBandByte);
  std::fill_n(memory + kBand, bytes, filling);
  return memory + kBand;
}

Tensor Arena::tensor(DType dtype, Shape shape) {
  Tensor tensor = view(nullptr, dtype, shape, device_);
  tensor.data = allocate(count(tensor) * (dtype == DType::kBFloat16 ? 2 : 4), 0xff);
  return tensor;
}

void Arena::synchronize() const {
#ifdef MOESAIC_WITH_CUDA
  if (device_.type != DeviceType::kCuda) return;
  if (const cudaError_t status = cudaDeviceSynchronize(); status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
#endif
}

bool Arena::bands_are_intact() const {
  const auto intact = [](const unsigned char* band) { return std::count(band, band + kBand, kBandByte) == kBand; };
  return std::all_of(blocks_.begin(), blocks_.end(), [&](const Block& block) {
    return intact(block.memory.get()) && intact(block.memory.get() + kBand + block.bytes);
  });
}

std::size_t count(const Tensor& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, std::int64_t{1}, std::multiplies());
}

std::vector<double> read(const Tensor& tensor) {
  std::vector<double> values(count(tensor));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (tensor.dtype == DType::kBFloat16) {
      values[i] = std::bit_cast<float>(std::uint32_t{static_cast<const std::uint16_t*>(tensor.data)[i]} << 16);
    } else if (tensor.dtype == DType::kFloat32) {
      values[i] = static_cast<const float*>(tensor.data)[i];
    } else {
      values[i] = static_cast<const std::int32_t*>(tensor.data)[i];
    }
  }
  return values;
}

void write(const Tensor& tensor, const std::vector<double>& values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto value = static_cast<float>(values[i]);
    if (tensor.dtype == DType::kBFloat16) {
      static_cast<std::uint16_t*>(tensor.data)[i] = std::bit_cast<std::uint32_t>(value) >> 16;
    } else if (tensor.dtype == DType::kFloat32) {
      static_cast<float*>(tensor.data)[i] = value;
    } else {
      static_cast<std::int32_t*>(tensor.data)[i] = static_cast<std::int32_t>(value);
    }
  }
}

}  // namespace moesaic::test
