# What `cmake --install` lays out for find_package(moesaic).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moesaic)

install(TARGETS moesaic EXPORT moesaicTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moesaic TYPE INCLUDE)
install(EXPORT moesaicTargets NAMESPACE moesaic:: DESTINATION ${package_folder})

configure_file(cmake/moesaicConfig.cmake.in moesaicConfig.cmake @ONLY)
write_basic_package_version_file(moesaicConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moesaicConfig.cmake ${PROJECT_BINARY_DIR}/moesaicConfigVersion.cmake
        DESTINATION ${package_folder})
