#include "torch.h"

namespace moesaic::binding {
namespace {

// These references last as long as the process.
struct Torch {
  const DLPackExchangeAPI* api = nullptr;
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle out_of_memory;
  nb::handle requires_grad;
  nb::handle is_meta;
  nb::handle is_neg;
} torch;

DLDevice to_dlpack(Device device) { return {device.type == DeviceType::kCuda ? kDLCUDA : kDLCPU, device.index}; }

bool is_true(const nb::object& value) { return value.is(Py_True); }

bool any_tensor(const nb::tuple& arguments, bool (*holds)(nb::handle)) {
  for (const nb::handle argument : arguments) {
    if (!argument.is_none() && is_tensor(argument) && holds(argument)) return true;
  }
  return false;
}

}  // namespace

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  torch.tensor_type = nb::getattr(module, "Tensor").release();
  torch.parameter_type = nb::getattr(module.attr("nn"), "Parameter").release();
  torch.out_of_memory = nb::getattr(module, "OutOfMemoryError").release();
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.is_meta = PyUnicode_InternFromString("is_meta");
  torch.is_neg = nb::getattr(torch.tensor_type, "is_neg").release();

  const nb::object capsule = nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__");
  torch.api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (torch.api == nullptr) throw nb::python_error();
  if (torch.api->header.version.major != DLPACK_MAJOR_VERSION) {
    throw nb::import_error("moesaic was built for another major version of DLPack than this PyTorch uses.");
  }
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) != 0;
}

bool needs_dispatcher(const nb::tuple& arguments) {
  return any_tensor(arguments, [](nb::handle tensor) {
    const bool plain = tensor.type().is(torch.tensor_type) || tensor.type().is(torch.parameter_type);
    return !plain || is_true(nb::getattr(tensor, torch.is_meta)) || is_true(torch.is_neg(tensor));
  });
}

bool any_requires_grad(const nb::tuple& arguments) {
  return any_tensor(arguments, [](nb::handle tensor) { return is_true(nb::getattr(tensor, torch.requires_grad)); });
}

DLTensor borrow(nb::handle tensor) {
  DLTensor view;
  if (torch.api->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.type == DeviceType::kCuda && torch.api->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

Allocation allocate(Device device, std::size_t bytes) {
  auto size = static_cast<std::int64_t>(bytes);
  DLTensor prototype = {.device = to_dlpack(device), .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  const auto set_error = [](void* /*context*/, const char* /*kind*/, const char* message) {
    PyErr_SetString(torch.out_of_memory.ptr(), message);
  };
  DLManagedTensorVersioned* memory = nullptr;
  if (torch.api->managed_tensor_allocator(&prototype, &memory, nullptr, set_error) != 0) throw nb::python_error();
  return {memory, memory->deleter};
}

}  // namespace moesaic::binding
