# With CMAKE_UNITY_BUILD, sources are compiled in groups, so each header is read and each template
# instantiated once a group. The groups are chosen anew whenever the build is configured.

# Sets `groups` to a list, in which each item is its members with "|" between them.
function(tessera_find_groups)
  execute_process(COMMAND "${PROJECT_SOURCE_DIR}/cmake/unity_groups.py" ${ARGN}
                  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" OUTPUT_VARIABLE lines
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" lines "${lines}")
  set(groups "${lines}" PARENT_SCOPE)
endfunction()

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

  tessera_find_groups(${candidates})
  foreach(group IN LISTS groups)
    string(REPLACE "|" ";" members "${group}")
    list(GET members 0 first)
    get_filename_component(first "${first}" ABSOLUTE)
    file(RELATIVE_PATH first "${PROJECT_SOURCE_DIR}" "${first}")
    string(MAKE_C_IDENTIFIER "${first}" name)
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  # GCC takes every included file for a header, where private types would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # It also spends a tenth of its time on collecting garbage, unless it may first use 1 GiB.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)
endfunction()

# For library sources that all get the same flags of their own, which CMake never groups. A file that
# includes each group is compiled in place of its members, and is added to the list `variable`.
function(tessera_merge_sources target variable)
  if(NOT CMAKE_UNITY_BUILD)
    return()
  endif()
  set_source_files_properties(${${variable}} PROPERTIES HEADER_FILE_ONLY ON)
  tessera_find_groups(${${variable}})
  set(merged "")
  foreach(group IN LISTS groups)
    string(REGEX REPLACE "([^|]+)[|]?" "#include \"tessera/\\1\"\n" includes "${group}")
    list(LENGTH merged number)
    list(APPEND merged "${CMAKE_CURRENT_BINARY_DIR}/Unity/${variable}_${number}.cpp")
    file(CONFIGURE OUTPUT "Unity/${variable}_${number}.cpp" CONTENT "${includes}")
  endforeach()
  target_sources(${target} PRIVATE ${merged})
  set(${variable} ${${variable}} ${merged} PARENT_SCOPE)
endfunction()
