find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED HINTS ${Python_SITELIB} PATH_SUFFIXES tvm_ffi/include)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
                    binding/arguments.cpp binding/module.cpp binding/torch.cpp)
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
# The extension has its own CUDA runtime, C++ runtime and GCC conversion routines, which must never meet those that
# PyTorch loads. So it also runs where the system's libstdc++ and libgcc are older than the compiler's.
target_link_libraries(_native PRIVATE moesaic gcc)
target_link_options(_native PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION moesaic COMPONENT python)
