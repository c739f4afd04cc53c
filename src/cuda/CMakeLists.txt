# CuTe's headers come from the nvidia-cutlass package, or from any CUTLASS 4 given as CUTLASS_INCLUDE_DIR.
find_package(Python QUIET COMPONENTS Interpreter)
find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90.hpp REQUIRED
          HINTS ${Python_SITELIB} PATH_SUFFIXES cutlass_library/source/include)

# add_kernels(target <nvcc code generation flags>) builds the .cu files of `folder` into the library.
function(add_kernels target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cu)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr ${ARGN})
  target_sources(moesaic PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# sm_80 code also runs on sm_86 and sm_89. Later GPUs compile the sm_90 PTX.
set(MOESAIC_CUDA_CODE "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=[sm_90,compute_90]"
    CACHE STRING "nvcc flags that choose the GPUs of the portable back end")
add_kernels(moesaic_portable ${CMAKE_CURRENT_SOURCE_DIR} ${MOESAIC_CUDA_CODE})
add_kernels(moesaic_hopper ${CMAKE_CURRENT_SOURCE_DIR}/sm90 -gencode=arch=compute_90a,code=sm_90a)

target_compile_definitions(moesaic PRIVATE MOESAIC_WITH_CUDA)
target_link_libraries(moesaic PRIVATE CUDA::cudart_static)
