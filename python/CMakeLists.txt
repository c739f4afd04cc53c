find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED HINTS ${Python_SITELIB} PATH_SUFFIXES tvm_ffi/include)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
                    binding/arguments.cpp binding/module.cpp binding/torch.cpp)
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_native PRIVATE moesaic)
# Our copy of the CUDA runtime must never meet the one that PyTorch loads.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _native LIBRARY DESTINATION moesaic COMPONENT python)
