// PyTorch's tensors, streams and allocator, reached through DLPack's C exchange API and not libtorch.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <memory>

#include "moesaic/tensor.h"

namespace moesaic::binding {

namespace nb = nanobind;

// Call once, before anything else here.
void import_torch();

bool is_tensor(nb::handle object);

// Whether a tensor among `arguments` is more than its memory: a subclass, a meta tensor or a lazily
// negated one.
bool needs_dispatcher(const nb::tuple& arguments);

bool any_requires_grad(const nb::tuple& arguments);

// Valid while the tensor is alive and unchanged.
DLTensor borrow(nb::handle tensor);

void* current_stream(Device device);

// Memory from PyTorch's allocator, which keeps it safe for the work queued on the current stream.
using Allocation = std::unique_ptr<DLManagedTensorVersioned, void (*)(DLManagedTensorVersioned*)>;
Allocation allocate(Device device, std::size_t bytes);

}  // namespace moesaic::binding
