# With CMAKE_UNITY_BUILD, sources are compiled in groups, so each header is read and each template
# instantiated once a group. The groups are chosen anew whenever the build is configured.

# Call this after the sources have their own flags, since those that have any are compiled alone.
function(tessera_group_sources target)
  if(NOT CMAKE_UNITY_BUILD)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  set(candidates "")
  foreach(source IN LISTS sources)
    get_source_file_property(options "${source}" COMPILE_OPTIONS)
    get_source_file_property(definitions "${source}" COMPILE_DEFINITIONS)
    if(NOT options AND NOT definitions)
      list(APPEND candidates "${source}")
    endif()
  endforeach()

  execute_process(COMMAND "${PROJECT_SOURCE_DIR}/cmake/unity_groups.py" ${candidates}
                  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" OUTPUT_VARIABLE lines
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" lines "${lines}")
  foreach(line IN LISTS lines)
    string(REPLACE "|" ";" members "${line}")
    list(GET members 0 first)
    get_filename_component(first "${first}" ABSOLUTE)
    file(RELATIVE_PATH first "${PROJECT_SOURCE_DIR}" "${first}")
    string(MAKE_C_IDENTIFIER "${first}" name)
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  # GCC takes every included file for a header, where private types would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
