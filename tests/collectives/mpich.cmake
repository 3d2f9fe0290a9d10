# The tests under MPI once more, with MPICH. Only the files that include mpi.h are compiled again:
# each program is linked from the objects that it already has, into mpich/bin.

find_program(TESSERA_MPICH_LAUNCHER NAMES mpiexec.mpich mpiexec.hydra)
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(TESSERA_MPICH QUIET mpich)
endif()
if(NOT TESSERA_MPICH_LAUNCHER OR NOT TESSERA_MPICH_FOUND OR CMAKE_UNITY_BUILD)
  add_test(NAME mpich-build CONFIGURATIONS long COMMAND sh -c "echo MPICH was not found; exit 77")
  set_tests_properties(mpich-build PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

get_target_property(mpich_sources tessera SOURCES)
list(FILTER mpich_sources INCLUDE REGEX "^collectives/mpi/mpi_")
list(TRANSFORM mpich_sources PREPEND "${PROJECT_SOURCE_DIR}/")
get_target_property(mpich_libraries tessera LINK_LIBRARIES)
list(REMOVE_ITEM mpich_libraries MPI::MPI_CXX)
add_library(tessera-with-mpich STATIC EXCLUDE_FROM_ALL ${mpich_sources}
            "$<FILTER:$<TARGET_OBJECTS:tessera>,EXCLUDE,/collectives/mpi/mpi_|cmake_pch>")
tessera_configure_target(tessera-with-mpich)
set_target_properties(tessera-with-mpich PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_definitions(tessera-with-mpich PUBLIC MPICH_SKIP_MPICXX)
target_include_directories(tessera-with-mpich PUBLIC "${PROJECT_BINARY_DIR}/include")
target_include_directories(tessera-with-mpich SYSTEM PUBLIC ${TESSERA_MPICH_INCLUDE_DIRS})
target_link_libraries(tessera-with-mpich PRIVATE ${mpich_libraries} ${TESSERA_MPICH_LINK_LIBRARIES})

add_custom_target(mpich-programs)
set(mpich_bin "${PROJECT_BINARY_DIR}/mpich/bin")
function(add_mpich_program name)
  add_executable(mpich-${name} EXCLUDE_FROM_ALL ${ARGN})
  tessera_configure_target(mpich-${name})
  set_target_properties(mpich-${name} PROPERTIES OUTPUT_NAME tessera-${name} LINKER_LANGUAGE CXX
                        RUNTIME_OUTPUT_DIRECTORY "${mpich_bin}" EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(mpich-${name} PRIVATE tessera-with-mpich)
  add_dependencies(mpich-programs mpich-${name})
endfunction()

foreach(name faults diagnose soak checkpoint-kills)
  add_mpich_program(${name} $<TARGET_OBJECTS:tessera-${name}>)
endforeach()
add_mpich_program(hosted "${CMAKE_CURRENT_LIST_DIR}/hosted.cpp")
add_mpich_program(tests $<TARGET_OBJECTS:tessera-tests> $<TARGET_OBJECTS:tessera-test-support>
                        $<TARGET_OBJECTS:tessera-examples> $<TARGET_OBJECTS:tessera-text>)
target_link_libraries(mpich-tests PRIVATE "${TESSERA_PCRE2_LIBRARY}")

add_test(NAME mpich-build CONFIGURATIONS long
         COMMAND "${CMAKE_COMMAND}" --build "${PROJECT_BINARY_DIR}" --target mpich-programs)
set_tests_properties(mpich-build PROPERTIES FIXTURES_SETUP mpich RUN_SERIAL ON)

# add_mpich_test(NAME SETTING COMMAND...)
function(add_mpich_test name setting)
  add_test(NAME mpich-${name} CONFIGURATIONS long COMMAND ${ARGN})
  set_tests_properties(mpich-${name} PROPERTIES FIXTURES_REQUIRED mpich ENVIRONMENT "${setting}")
endfunction()

set(hydra "${CMAKE_CURRENT_SOURCE_DIR}/support/mpirun" "${TESSERA_MPICH_LAUNCHER}")
foreach(ranks 2 3 4 6)
  add_mpich_test(${ranks} "" ${hydra} ${ranks} "${mpich_bin}/tessera-tests")
endforeach()
set(mpich_collectives "${mpich_bin}/tessera-tests" "--source-file=*/collectives/*")
add_mpich_test(many-ranks "" ${hydra} 9 ${mpich_collectives})
add_mpich_test(without-shared-memory TESSERA_SHARED_MEMORY=0 ${hydra} 4 ${mpich_collectives})
# MPICH then takes the odd and the even ranks for two hosts.
add_mpich_test(two-hosts MPIR_CVAR_NUM_CLIQUES=2 ${hydra} 5 ${mpich_collectives})
add_mpich_test(hosted "" ${hydra} 4 "${mpich_bin}/tessera-hosted")
add_mpich_test(hosted-with-threads "" ${hydra} 3 "${mpich_bin}/tessera-hosted" threads)
add_mpich_test(soak TESSERA_SHARED_MEMORY=0 ${hydra} 2 "${mpich_bin}/tessera-soak" 200000)
add_mpich_test(checkpoint-kills "" "${mpich_bin}/tessera-checkpoint-kills" 2 ${hydra} 3)
add_mpich_test(faults "" "${CMAKE_CURRENT_LIST_DIR}/fault_matrix.py" "${mpich_bin}" 4 ${hydra} 4)
set_tests_properties(mpich-faults PROPERTIES RESOURCE_LOCK fault-matrix)
