cmake_minimum_required(VERSION 4.4)
project(moesaic VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "moesaic needs GCC 16, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX.")
endif()

set(MOESAIC_CUDA AUTO CACHE STRING "Build the CUDA back ends: ON, OFF, or AUTO to do so if nvcc is found")
option(MOESAIC_PYTHON "Build the Python extension" OFF)
option(MOESAIC_TESTS "Build the C++ tests" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CUDA_STANDARD 20)  # the most that nvcc 13.0 takes, so include/ and src/core/ keep to it too
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names them for each file
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

file(GLOB operator_sources CONFIGURE_DEPENDS src/ops/*.cpp)
add_library(moesaic STATIC ${operator_sources})
add_library(moesaic::moesaic ALIAS moesaic)
target_compile_features(moesaic PUBLIC cxx_std_20)
target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)

add_subdirectory(src/cpu)

set(MOESAIC_WITH_CUDA ${MOESAIC_CUDA})
if(MOESAIC_CUDA STREQUAL AUTO)
  # An nvcc that is there but cannot compile, as with a host compiler too new for it, must stop the build.
  find_program(MOESAIC_NVCC nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin)
  if(MOESAIC_NVCC OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(MOESAIC_WITH_CUDA ON)
  else()
    set(MOESAIC_WITH_CUDA OFF)
  endif()
endif()
message(STATUS "moesaic's CUDA back ends: ${MOESAIC_WITH_CUDA}")
if(MOESAIC_WITH_CUDA)
  enable_language(CUDA)
  # nvcc may use an older GCC, whose libstdc++ would be found first and lacks symbols that the other files need.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")
  find_package(CUDAToolkit REQUIRED)
  add_subdirectory(src/cuda)
endif()

include(cmake/install.cmake)

if(MOESAIC_PYTHON)
  add_subdirectory(python)
endif()
if(MOESAIC_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
