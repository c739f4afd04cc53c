// What nvcc declares and Clang does not. tidy.py includes it before each CUDA file.
#pragma once

#define __CUDACC_VER_MAJOR__ 13

template <class Value>
  requires(sizeof(Value) == 16)
__device__ Value atomicCAS(Value* address, Value expected, Value desired);
