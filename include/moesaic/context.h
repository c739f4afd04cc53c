// Where an operator runs. The caller owns all memory and streams.
//
// Each operator has a struct of arguments and two functions:
//
//   std::size_t workspace_size(const Arguments&, const Context& = {});
//   void name(const Arguments&, const Context&);
//
// Both throw std::invalid_argument, which names the argument, before any output is written, and
// std::runtime_error if CUDA reports a failure. Neither waits for the device.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "moesaic/tensor.h"

namespace moesaic {

struct Context {
  // At least workspace_size() bytes on the tensors' device. It may hold anything on entry, and
  // belongs to the call until the call has finished on its stream.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;         // a cudaStream_t; unused on CPU
  std::string_view backend = {};  // a name from backends(); if empty, or of another device type, the best runs
  // Optional. If the workspace is too small, this is called once, with a size in bytes, and returns one to use instead.
  std::function<void*(std::size_t)> allocate = {};
};

struct BackendInfo {
  std::string_view name;
  DeviceType device;
  bool runs_here;
};

// The back ends in this build, best first within each device type. A name with a slash pins one
// tile size of the back end before the slash, for tests and benchmarks.
std::vector<BackendInfo> backends(int cuda_device = 0);

}  // namespace moesaic
