# Most of a file's compile time goes to the standard library, which a folder's files can share.
function(foveal_unite_by_folder target)
  if(NOT FOVEAL_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes each included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  # The CPU's passes use the same private names, and are long enough to stand alone. CMake leaves out any file
  # with options of its own.
  list(FILTER sources EXCLUDE REGEX "/cpu/(forward|backward)\\.cpp$")
  foreach(source IN LISTS sources)
    if(source MATCHES "/src/([^/]+)/[^/]+$")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
    endif()
  endforeach()
endfunction()
