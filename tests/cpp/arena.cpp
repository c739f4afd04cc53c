#include "arena.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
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
    if (cudaMalloc(&memory, bytes) != cudaSuccess) throw std::bad_alloc();
    return {memory, cudaFree};
  }
#endif
  return {new unsigned char[bytes], std::default_delete<unsigned char[]>()};
}

// Between the host and `device`, in either direction.
void copy([[maybe_unused]] Device device, void* to, const void* from, std::size_t bytes) {
#ifdef MOESAIC_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    const cudaError_t status = cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

template <class Element>
std::vector<Element> fetch(Device device, const void* from, std::size_t count) {
  std::vector<Element> elements(count);
  copy(device, elements.data(), from, count * sizeof(Element));
  return elements;
}

template <class Element, class Decode>
std::vector<double> read_as(const Tensor& tensor, Decode decode) {
  const std::vector<Element> elements = fetch<Element>(tensor.device, tensor.data, count(tensor));
  std::vector<double> values(elements.size());
  std::transform(elements.begin(), elements.end(), values.begin(), decode);
  return values;
}

template <class Element, class Encode>
void write_as(const Tensor& tensor, const std::vector<double>& values, Encode encode) {
  std::vector<Element> elements(values.size());
  std::transform(values.begin(), values.end(), elements.begin(), encode);
  copy(tensor.device, tensor.data, elements.data(), elements.size() * sizeof(Element));
}

}  // namespace

void* Arena::allocate(std::size_t bytes, unsigned char filling) {
  unsigned char* memory = blocks_.emplace_back(Block{allocate_on(device_.type, bytes + 2 * kBand), bytes}).memory.get();
  std::vector<unsigned char> contents(bytes + 2 * kBand, filling);
  std::ranges::fill(std::span(contents).first(kBand), kBandByte);
  std::ranges::fill(std::span(contents).last(kBand), kBandByte);
  copy(device_, memory, contents.data(), contents.size());
  return memory + kBand;
}

Tensor Arena::tensor(DType dtype, Shape shape) {
  Tensor tensor = view(nullptr, dtype, shape, device_);
  tensor.data = allocate(count(tensor) * (dtype == DType::kBFloat16 ? 2 : 4), 0xff);
  return tensor;
}

bool Arena::bands_are_intact() const {
  const auto intact = [&](const unsigned char* band) {
    return fetch<unsigned char>(device_, band, kBand) == std::vector(kBand, kBandByte);
  };
  return std::all_of(blocks_.begin(), blocks_.end(), [&](const Block& block) {
    return intact(block.memory.get()) && intact(block.memory.get() + kBand + block.bytes);
  });
}

std::size_t count(const Tensor& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, std::int64_t{1}, std::multiplies());
}

std::vector<double> read(const Tensor& tensor) {
  if (tensor.dtype == DType::kFloat32) return read_as<float>(tensor, std::identity());
  if (tensor.dtype == DType::kInt32) return read_as<std::int32_t>(tensor, std::identity());
  return read_as<std::uint16_t>(tensor, [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); });
}

void write(const Tensor& tensor, const std::vector<double>& values) {
  if (tensor.dtype == DType::kFloat32) return write_as<float>(tensor, values, std::identity());
  if (tensor.dtype == DType::kInt32) return write_as<std::int32_t>(tensor, values, std::identity());
  write_as<std::uint16_t>(tensor, values, [](float value) { return std::bit_cast<std::uint32_t>(value) >> 16; });
}

}  // namespace moesaic::test
