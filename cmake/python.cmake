# The extension, foveal._core. `-C wheel.py-api=cp312` makes one that every later Python loads too.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python extension needs `pip install nanobind`. "
                      "For the C++ library alone, pass -DFOVEAL_PYTHON=OFF.")
endif()

file(GLOB python_sources CONFIGURE_DEPENDS src/python/*.cpp)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${python_sources})
target_link_libraries(_core PRIVATE foveal_core)
# The private bindings, for tools and tests, see past the public API.
target_include_directories(_core PRIVATE src kernels)
target_compile_definitions(_core PRIVATE FOVEAL_VERSION="${PROJECT_VERSION}")
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
  # Else a libfoveal in the same process would take over some of the extension's calls.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

foveal_unite_by_folder(_core)
foreach(library nanobind-static nanobind-static-abi3)
  if(FOVEAL_UNITY AND TARGET ${library})
    set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION foveal COMPONENT python)
else()
  # A plain CMake build runs in place, with PYTHONPATH=python.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/foveal)
endif()
