# The C++ library, its headers, and what find_package(foveal) reads.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS foveal foveal_core EXPORT foveal-targets
        ARCHIVE COMPONENT cpp LIBRARY COMPONENT cpp RUNTIME COMPONENT cpp)
install(DIRECTORY include/foveal TYPE INCLUDE COMPONENT cpp)
install(EXPORT foveal-targets NAMESPACE foveal:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES cmake/foveal-config.cmake ${PROJECT_BINARY_DIR}/foveal-config-version.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
