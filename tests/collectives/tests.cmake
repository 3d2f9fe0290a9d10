# Runs of the collectives that need a setting, a network or a failing job of their own.

set(here "${CMAKE_CURRENT_LIST_DIR}")
set(collective_tests $<TARGET_FILE:tessera-tests>
                     "--source-file=*/collectives_test.cpp,*/guarantees_test.cpp")
set(moving_tests $<TARGET_FILE:tessera-tests> "--test-suite=ranks"
                 "--source-file=*/collectives/*,*/redistribute_property_test.cpp")

# Data past the piece size goes in rounds, as messages past 2^31 elements do. This one is smaller
# than most rows and divides no dtype's size.
add_test(NAME small-pieces COMMAND ${moving_tests})
set_tests_properties(small-pieces PROPERTIES ENVIRONMENT TESSERA_PIECE_BYTES=61)

if(NOT TESSERA_HAS_MPI)
  return()
endif()

# This one is just too large to travel with its envelope.
add_test(NAME mpi-small-pieces COMMAND ${mpirun} 3 ${collective_tests})
set_tests_properties(mpi-small-pieces PROPERTIES ENVIRONMENT TESSERA_PIECE_BYTES=8203)

add_test(NAME mpi-two-hosts COMMAND "${here}/two_hosts.sh" "${MPIEXEC_EXECUTABLE}" ${moving_tests})
set_tests_properties(mpi-two-hosts PROPERTIES SKIP_RETURN_CODE 77)

add_executable(tessera-faults "${here}/faults.cpp")
tessera_configure_target(tessera-faults)
target_link_libraries(tessera-faults PRIVATE tessera)

function(add_fault_test fault seconds pattern)
  add_test(NAME mpi-fault-${fault} COMMAND "${here}/expect_fault.sh" "${pattern}"
                                           ${mpirun} 3 $<TARGET_FILE:tessera-faults> ${fault})
  set_tests_properties(mpi-fault-${fault} PROPERTIES
    ENVIRONMENT "MPIEXEC_TIMEOUT=60;TESSERA_TIMEOUT=${seconds}")
endfunction()

add_fault_test(first-throws 600 "rank 0: planted failure")
add_fault_test(last-throws 600 "rank 2: planted failure")
add_fault_test(all-throw 600 "rank [0-2]: planted failure")
add_fault_test(others-compute 600 "rank 2: planted failure")
add_fault_test(other-collective 600 "disagree.*rank 2 is at broadcast")
add_fault_test(other-count 600 "disagree.*rank 2 is at all_reduce.float32.7.,")
add_fault_test(early-return 600 "disagree.*rank 2 is at the end of its program")
add_fault_test(stray-message 600 "rank 0 ended without meeting the send.* of rank 2")
add_fault_test(timeout 2 "gave up after 2 s.*all_reduce.*for rank 2")
add_fault_test(first-is-frozen 2 "gave up after 2 s.*for rank 0")
