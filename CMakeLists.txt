cmake_minimum_required(VERSION 3.25)
project(moesaic VERSION 0.1.0 LANGUAGES CXX)

set(MOESAIC_CUDA AUTO CACHE STRING "Build the CUDA back ends: ON, OFF, or AUTO to do so if nvcc is found")
option(MOESAIC_PYTHON "Build the Python extension" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")  # GCC 12 warns falsely inside std::string

file(GLOB operator_sources CONFIGURE_DEPENDS src/ops/*.cpp)
add_library(moesaic STATIC ${operator_sources})
add_library(moesaic::moesaic ALIAS moesaic)
target_compile_features(moesaic PUBLIC cxx_std_20)
target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)

add_subdirectory(src/cpu)

if(MOESAIC_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(MOESAIC_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(MOESAIC_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names them for each file
  enable_language(CUDA)
  add_subdirectory(src/cuda)
endif()

if(MOESAIC_PYTHON)
  add_subdirectory(python)
endif()
