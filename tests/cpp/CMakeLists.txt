include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_executable(moesaic_tests arena.cpp divisor_test.cpp interface_test.cpp)
target_include_directories(moesaic_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moesaic_tests PRIVATE moesaic GTest::gtest_main)
if(MOESAIC_WITH_CUDA)
  target_compile_definitions(moesaic_tests PRIVATE MOESAIC_WITH_CUDA)
  target_link_libraries(moesaic_tests PRIVATE CUDA::cudart_static)
endif()
include(GoogleTest)
gtest_discover_tests(moesaic_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60)

# Builds the example as a user would: as its own project, against an installed package.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME Package.Installs
         COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
add_test(NAME Package.RunsTheExample
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
                 --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
                 --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}
                 --test-command layer_cpu)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.RunsTheExample PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP example)
if(MOESAIC_WITH_CUDA)
  add_test(NAME Package.RunsTheCudaExample COMMAND ${CMAKE_CURRENT_BINARY_DIR}/example/layer_cuda)
  set_tests_properties(Package.RunsTheCudaExample PROPERTIES FIXTURES_REQUIRED example
                       SKIP_REGULAR_EXPRESSION "driver version is insufficient;no CUDA-capable device")
endif()
