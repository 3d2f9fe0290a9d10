# What is installed, as users meet it.

# Each public header compiles alone. As a target, that is done again only when one changes.
list(TRANSFORM TESSERA_FOLDERS APPEND "/*.h" OUTPUT_VARIABLE patterns)
list(TRANSFORM patterns PREPEND "${PROJECT_SOURCE_DIR}/")
list(APPEND patterns "${PROJECT_SOURCE_DIR}/models/*.h" "${PROJECT_SOURCE_DIR}/models/text/*.h")
file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${patterns})
if(NOT TESSERA_HAS_MPI)
  list(REMOVE_ITEM headers interop/mpi.h)
endif()
list(APPEND headers tessera.h)

# Moves those of `headers` that include `base`, directly or not, into the list `users`.
function(take_headers_that_include base)
  set(users "")
  set(found ${base})
  while(found)
    list(JOIN found "|" included)
    set(found "")
    foreach(header IN LISTS headers)
      file(STRINGS "${PROJECT_SOURCE_DIR}/${header}" lines REGEX "^#include \"tessera/(${included})\"")
      if(lines)
        list(APPEND found ${header})
      endif()
    endforeach()
    list(APPEND users ${found})
    list(REMOVE_ITEM headers ${found})
  endwhile()
  set(headers ${headers} PARENT_SCOPE)
  set(users ${users} PARENT_SCOPE)
endfunction()

function(add_header_check target)
  add_library(${target} OBJECT)
  foreach(header IN LISTS ARGN)
    set(source "${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cpp")
    file(CONFIGURE OUTPUT "${source}" CONTENT "#include <tessera/${header}>\n")
    target_sources(${target} PRIVATE "${source}")
  endforeach()
  tessera_configure_target(${target})
  target_compile_options(${target} PRIVATE -O0 -Wpedantic)
  target_link_libraries(${target} PRIVATE tessera Eigen3::Eigen
                                          $<$<BOOL:${TESSERA_HAS_MPI}>:MPI::MPI_CXX>)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# Most headers include one of these, so precompiling it for them hides no missing include. Which ones
# do is found when the build is configured, as `./run` does every time.
foreach(base dtensor/dtensor.h tensor/tensor.h)
  take_headers_that_include(${base})
  get_filename_component(name ${base} NAME_WE)
  add_header_check(tessera-headers-${name} ${users})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_precompile_headers(tessera-headers-${name} PRIVATE <tessera/${base}>)
    target_compile_options(tessera-headers-${name} PRIVATE -fpch-preprocess)
  endif()
endforeach()
add_header_check(tessera-headers ${headers})

if(TESSERA_INSTALL AND PROJECT_IS_TOP_LEVEL)
  add_test(NAME installed
           COMMAND "${CMAKE_CURRENT_LIST_DIR}/installed.sh" "${PROJECT_BINARY_DIR}"
                   "${CMAKE_CXX_COMPILER}" "$<$<BOOL:${TESSERA_HAS_MPI}>:${MPIEXEC_EXECUTABLE}>")
endif()

add_test(NAME unity-groups COMMAND "${CMAKE_CURRENT_LIST_DIR}/unity_groups.py")

# It compiles the whole library again.
add_test(NAME fetched CONFIGURATIONS long COMMAND "${CMAKE_CURRENT_LIST_DIR}/fetched.sh"
                                          "${CMAKE_CURRENT_BINARY_DIR}/fetched" debug)

# A write to a temporary would change nothing, so the compiler refuses it and names the remedy.
set(compile "${CMAKE_CXX_COMPILER}" -std=c++20 -fsyntax-only "-I${PROJECT_BINARY_DIR}/include"
            "${CMAKE_CURRENT_LIST_DIR}/statement.cpp")
add_test(NAME compiles-remedies COMMAND ${compile})
function(add_refused_statement name statement remedy)
  add_test(NAME refuses-${name} COMMAND ${compile} "-DSTATEMENT=${statement}")
  set_tests_properties(refuses-${name} PROPERTIES
                       PASS_REGULAR_EXPRESSION "error: static[^\n]*is a temporary[^\n]*${remedy}")
endfunction()
add_refused_statement(assigned-slice "select(x, 0, 0) = y" write_slice_)
add_refused_statement(assigned-index "x[0] = y" index_put_)
add_refused_statement(assigned-gradient "w.grad() = y" set_grad)
add_refused_statement(cleared-gradient "w.grad() = {}" set_grad)
add_refused_statement(assigned-shard "x.local() = y.local()" from_local)
add_test(NAME refuses-updated-index COMMAND ${compile} "-DSTATEMENT=x[y > 0] += 1")
set_tests_properties(refuses-updated-index PROPERTIES
                     PASS_REGULAR_EXPRESSION "error: [^\n]*deleted[^\n]*use_index_put_")
