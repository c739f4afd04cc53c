#include "cuda/launch.cuh"
#include "cuda/portable.h"

namespace moesaic::cuda {

bool Portable::runs_on(int device) const { return device_facts(device).capability >= 80; }

int Portable::switch_device(int device) const {
  int current = 0;
  check(cudaGetDevice(&current), "reading the current device");
  if (current != device) check(cudaSetDevice(device), "choosing the device");
  return current;
}

}  // namespace moesaic::cuda
