#include <algorithm>

#include "ops/operator.h"

namespace moesaic {
namespace {

std::span<const Backend* const> built_for(DeviceType type) {
  if (type == DeviceType::kCpu) return cpu_backends();
#ifdef MOESAIC_WITH_CUDA
  return cuda_backends();
#else
  return {};
#endif
}

}  // namespace

const Backend& choose_backend(const Run& run, Device device, std::string_view name) {
  const auto built = built_for(device.type);
  const auto others = built_for(device.type == DeviceType::kCpu ? DeviceType::kCuda : DeviceType::kCpu);
  if (std::any_of(others.begin(), others.end(), [&](const Backend* other) { return other->name() == name; })) name = {};
  for (const Backend* backend : built) {
    if ((name.empty() || backend->name() == name) && backend->runs_on(device.index)) return *backend;
  }
  if (built.empty()) run.fail("the tensors are on ", name_of(device), ", but moesaic was built without CUDA.");
  if (name.empty())
    run.fail("the tensors are on ", name_of(device), ", expected a GPU of sm_80 or later with a CUDA 13 driver.");
  run.fail("backend \"", name, "\" does not run on ", name_of(device), "; backends() lists those that do.");
}

std::vector<BackendInfo> backends(int cuda_device) {
  std::vector<BackendInfo> all;
  for (const Device device : {Device{DeviceType::kCuda, cuda_device}, Device{}}) {
    for (const Backend* backend : built_for(device.type)) {
      all.push_back({backend->name(), device.type, backend->runs_on(device.index)});
    }
  }
  return all;
}

}  // namespace moesaic
