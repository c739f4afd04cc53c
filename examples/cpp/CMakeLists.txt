cmake_minimum_required(VERSION 4.4)
project(layer LANGUAGES CXX)

find_package(moesaic 0.1 REQUIRED)
add_executable(layer_cpu layer_cpu.cpp)
target_link_libraries(layer_cpu PRIVATE moesaic::moesaic)

if(moesaic_WITH_CUDA)
  add_executable(layer_cuda layer_cuda.cpp)
  target_link_libraries(layer_cuda PRIVATE moesaic::moesaic CUDA::cudart_static)
endif()
