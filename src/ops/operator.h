// The frame that every operator runs in.
#pragma once

#include "core/backend.h"
#include "ops/checker.h"

namespace moesaic {

const Backend& choose_backend(const Run& run, Device device, std::string_view name);

struct Call {
  const Checker& check;
  Run& run;
  const Backend& backend;
};

// `body` checks the arguments and hands steps to the back end.
template <class Args>
struct Operator {
  const char* name;
  Device (*device_of)(const Args&);
  void (*body)(const Call&, const Args&);

  [[nodiscard]] size_t workspace_size(const Args& args, const Context& context) const {
    const Device device = device_of(args);
    Run run(name, device.index);
    body({Checker(run, device), run, choose_backend(run, device, context.backend)}, args);
    return run.workspace_needed();
  }

  void operator()(const Args& args, const Context& context) const {
    const Device device = device_of(args);
    const size_t given = context.workspace != nullptr ? context.workspace_bytes : 0;
    const size_t needed = workspace_size(args, context);
    void* allocated = given < needed && context.allocate ? context.allocate(needed) : nullptr;
    Run run(name, device.index, context.stream, allocated != nullptr ? allocated : context.workspace);
    if (given < needed && allocated == nullptr)
      run.fail("workspace has ", given, " bytes, expected at least ", needed, ".");
    const Backend& backend = choose_backend(run, device, context.backend);
    const RestoreDevice restore{backend, backend.switch_device(device.index), device.index};
    body({Checker(run, device), run, backend}, args);
  }

 private:
  struct RestoreDevice {
    const Backend& backend;
    int previous;
    int current;

    ~RestoreDevice() {
      if (previous != current) static_cast<void>(backend.switch_device(previous));
    }
  };
};

}  // namespace moesaic
