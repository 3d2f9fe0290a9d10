# Runs of the collectives that need a setting, a network or a failing job of their own.

set(here "${CMAKE_CURRENT_LIST_DIR}")
set(collective_tests $<TARGET_FILE:tessera-tests>
                     "--source-file=*/collectives_test.cpp,*/guarantees_test.cpp")
set(moving_tests $<TARGET_FILE:tessera-tests> "--test-suite=ranks"
                 "--source-file=*/collectives/*,*/redistribute_property_test.cpp")

# Data past the piece size goes in rounds, as messages past 2^31 elements do. This one is smaller
# than most rows and divides no dtype's size. The tests of megabytes would take minutes with it.
add_test(NAME small-pieces COMMAND ${moving_tests}
         "--test-case-exclude=large collectives *,a flood of messages *,collectives of any size *")
set_tests_properties(small-pieces PROPERTIES ENVIRONMENT TESSERA_PIECE_BYTES=61)

foreach(name faults soak)
  add_executable(tessera-${name} "${here}/${name}.cpp")
  tessera_configure_target(tessera-${name})
  target_compile_options(tessera-${name} PRIVATE -O0)
  target_link_libraries(tessera-${name} PRIVATE tessera)
endforeach()

set(fault_matrix "${here}/fault_matrix.py" $<TARGET_FILE_DIR:tessera-faults>)
add_test(NAME faults COMMAND ${fault_matrix} 4)
# So many ranks take two levels, and a member with another size another algorithm.
add_test(NAME faults-in-trees CONFIGURATIONS long COMMAND ${fault_matrix} 10)
add_test(NAME start-up COMMAND "${here}/start_up.sh" $<TARGET_FILE:tessera-faults>
                               $<$<BOOL:${TESSERA_HAS_MPI}>:mpi> COMMAND_EXPAND_LISTS)

if(NOT TESSERA_HAS_MPI)
  return()
endif()

# This one is just too large to travel with its envelope.
add_test(NAME mpi-small-pieces COMMAND ${mpirun} 3 ${collective_tests})
set_tests_properties(mpi-small-pieces PROPERTIES ENVIRONMENT TESSERA_PIECE_BYTES=8203)

# From nine ranks on, or with such pieces, one round fills half of a rank's outbox.
set(load_test $<TARGET_FILE:tessera-tests> "--source-file=*/load_test.cpp")
add_test(NAME mpi-many-ranks COMMAND ${mpirun} 9 $<TARGET_FILE:tessera-tests>
                                     "--source-file=*/load_test.cpp,*/trees_test.cpp")
add_test(NAME mpi-large-pieces COMMAND ${mpirun} 2 ${load_test})
set_tests_properties(mpi-large-pieces PROPERTIES ENVIRONMENT TESSERA_PIECE_BYTES=2097152)

add_test(NAME mpi-without-shared-memory COMMAND ${mpirun} 3 ${moving_tests})
set_tests_properties(mpi-without-shared-memory PROPERTIES ENVIRONMENT TESSERA_SHARED_MEMORY=0)
# Enough for Open MPI's own segments, and not for ours too.
add_test(NAME mpi-short-of-memory COMMAND "${here}/own_shared_memory.sh" 16m
                                          ${mpirun} 2 ${collective_tests})

add_test(NAME mpi-two-hosts COMMAND "${here}/two_hosts.sh" "${MPIEXEC_EXECUTABLE}" ${moving_tests})
add_test(NAME mpi-cut-link COMMAND "${here}/cut_link.sh" "${MPIEXEC_EXECUTABLE}"
                                   $<TARGET_FILE:tessera-faults>)
add_test(NAME mpi-unequal-hosts COMMAND "${here}/two_hosts.sh" "${MPIEXEC_EXECUTABLE}"
                                        $<TARGET_FILE:tessera-tests> "--source-file=*/trees_test.cpp")
set_tests_properties(mpi-unequal-hosts PROPERTIES ENVIRONMENT RANKS_ON_HOSTS=3+2)
set_tests_properties(mpi-two-hosts mpi-unequal-hosts mpi-cut-link PROPERTIES SKIP_RETURN_CODE 77)

foreach(ranks 2 4)
  add_test(NAME mpi-faults-${ranks} COMMAND ${fault_matrix} ${ranks} ${mpirun} ${ranks})
endforeach()
add_test(NAME mpi-faults-in-trees CONFIGURATIONS long COMMAND ${fault_matrix} 9 ${mpirun} 9)
set_tests_properties(faults-in-trees mpi-faults-in-trees PROPERTIES RESOURCE_LOCK fault-matrix)
add_test(NAME mpi-soak CONFIGURATIONS long
         COMMAND "${here}/own_shared_memory.sh" 256m ${mpirun} 4 $<TARGET_FILE:tessera-soak> 1000000)

add_executable(tessera-hosted "${here}/hosted.cpp")
tessera_configure_target(tessera-hosted)
target_compile_options(tessera-hosted PRIVATE -O0)
target_link_libraries(tessera-hosted PRIVATE tessera MPI::MPI_CXX)
add_test(NAME mpi-hosted COMMAND ${mpirun} 4 $<TARGET_FILE:tessera-hosted>)
add_test(NAME mpi-hosted-with-threads COMMAND ${mpirun} 3 $<TARGET_FILE:tessera-hosted> threads)
