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

// Raises a kernel's limit on shared memory to the device's own, so that threads which race to set it agree. Returns
// whether the kernel was compiled for sm_90 or later: a newer GPU can also run older PTX, which does not await.
bool prepare(const void* kernel, int device) {
  thread_local std::map<std::pair<const void*, int>, bool> awaits;
  if (const auto known = awaits.find({kernel, device}); known != awaits.end()) return known->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int bytes = device_facts(device).shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
  return awaits[{kernel, device}] = attributes.ptxVersion >= 90;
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
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {1, grid.cluster_height, 1};
  const unsigned count = !prepare(kernel, run.device()) ? 0 : grid.cluster_height > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{
      grid.blocks, dim3(grid.threads), grid.shared_bytes, static_cast<cudaStream_t>(run.stream()), attributes, count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace moesaic::cuda
