#include <map>
#include <string>
#include <vector>

#include "cuda/launch.cuh"

namespace moesaic::cuda {
namespace {

std::vector<DeviceFacts> query_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return {};
  std::vector<DeviceFacts> devices;
  for (int device = 0; device < count; ++device) {
    const auto attribute = [device](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, device), "reading a device's attributes");
      return value;
    };
    devices.push_back({attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor),
                       attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
  }
  return devices;
}

// The limit is raised to the device's own, so threads that race to set it agree.
void allow_large_shared_memory(const void* kernel, int device) {
  thread_local std::map<std::pair<const void*, int>, bool> allowed;
  bool& done = allowed[{kernel, device}];
  if (done) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int bytes = device_facts(device).shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
  done = true;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("moesaic: CUDA failed while ") + what + ": " + cudaGetErrorString(status));
}

const DeviceFacts& device_facts(int device) {
  static const std::vector<DeviceFacts> devices = query_devices();
  static constexpr DeviceFacts kAbsent;
  return device >= 0 && device < static_cast<int>(devices.size()) ? devices[device] : kAbsent;
}

dim3 blocks_for(int64_t items, int64_t per_block) {
  const int64_t blocks = ceil_div(items, per_block);
  if (blocks > INT32_MAX) throw std::invalid_argument("moesaic: these sizes need more than 2^31 CUDA blocks.");
  return {static_cast<unsigned>(blocks)};
}

void launch_kernel(const Run& run, const void* kernel, const Grid& grid, void** arguments) {
  if (run.dry() || grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 32 * 1024) allow_large_shared_memory(kernel, run.device());
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks,       dim3(grid.threads),
                                  grid.shared_bytes, static_cast<cudaStream_t>(run.stream()),
                                  &early_start,      device_facts(run.device()).capability >= 90 ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace moesaic::cuda
