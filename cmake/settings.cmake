# How Tessera's own targets are compiled. Nothing here reaches a project that includes Tessera.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  find_program(TESSERA_CCACHE ccache)
  if(TESSERA_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # Without this it would not keep what is compiled with a precompiled header.
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros "${TESSERA_CCACHE}")
    set(CMAKE_CUDA_COMPILER_LAUNCHER "${TESSERA_CCACHE}")
  endif()
endif()

function(tessera_configure_target target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF UNITY_BUILD_MODE GROUP)
  # Option structs are meant to be filled in part.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<CONFIG:Release>:-O2> $<$<BOOL:${TESSERA_WARNINGS_AS_ERRORS}>:-Werror>)
endfunction()

# Reading the standard headers takes a third of a cold build. They never change, so an edit rebuilds
# no more than without this. clang-tidy reads the sources without it, and finds a missing include.
function(tessera_precompile_headers target)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  endif()
  target_precompile_headers(${target} PRIVATE <algorithm> <array> <atomic> <chrono> <cmath>
    <functional> <map> <memory> <mutex> <optional> <ostream> <set> <span> <string> <unordered_map>
    <variant> <vector> <fmt/core.h> ${ARGN})
  target_compile_options(${target} PRIVATE -fpch-preprocess)
endfunction()

# For a program that is not optimised. The linker keeps the first copy of each inline function, and if
# that were the program's, the library would run at half its speed. More libraries may be named.
function(tessera_link_library_first target)
  if(NOT BUILD_SHARED_LIBS)
    set(files tessera ${ARGN})
    list(TRANSFORM files REPLACE ".+" "$<TARGET_FILE:\\0>")
    list(JOIN files "," files)
    target_link_options(${target} PRIVATE "LINKER:--whole-archive,${files},--no-whole-archive")
  endif()
endfunction()
