find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB common_sources CONFIGURE_DEPENDS *.cpp)
target_sources(moesaic PRIVATE ${common_sources})
target_link_libraries(moesaic PRIVATE OpenMP::OpenMP_CXX)

# Compiles simd/ into the namespace moesaic::cpu::<name>. It is optimised in every build type, so that
# no inline function is left out of line for the linker to share between instruction sets.
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)
function(add_instruction_set name)
  add_library(moesaic_${name} OBJECT ${simd_sources})
  target_include_directories(moesaic_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(moesaic_${name} PRIVATE MOESAIC_ISA=${name})
  target_compile_options(moesaic_${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(moesaic_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_sources(moesaic PRIVATE $<TARGET_OBJECTS:moesaic_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vbmi)
  add_instruction_set(amx ${avx512} -mavx512bf16 -mavx512vbmi -mamx-tile -mamx-bf16)
endif()
