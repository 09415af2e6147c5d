# Defines foveal::foveal, the shared library, and foveal::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/foveal-targets.cmake)
