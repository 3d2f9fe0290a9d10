# What ctest needs to know to run tests side by side. `./run test` gives it four slots for each core.

# set_where_defined(TESTS... PROPERTIES NAME VALUE...): passes over tests that this build lacks.
function(set_where_defined)
  cmake_parse_arguments(given "" "" PROPERTIES ${ARGN})
  foreach(test IN LISTS given_UNPARSED_ARGUMENTS)
    if(TEST ${test})
      set_tests_properties(${test} PROPERTIES ${given_PROPERTIES})
    endif()
  endforeach()
endfunction()

get_property(all_tests DIRECTORY PROPERTY TESTS)
# That leaves a slot on each core for a test that waits.
set_tests_properties(${all_tests} PROPERTIES PROCESSORS 3)

# These mostly wait for deadlines, so they take one slot. They are the longest, so they start first.
set_where_defined(faults mpi-faults-2 mpi-faults-4 mpi-cut-link emulated-scenes mpi-program-bad_input
                  PROPERTIES PROCESSORS 1 COST 100)
# Each starts three jobs at once, and more would make healthy ranks miss their short deadlines.
set_where_defined(faults mpi-faults-2 mpi-faults-4 PROPERTIES RESOURCE_LOCK fault-matrix)
set_where_defined(mpi-program-export mpi-program-warnings mpi-program-resume mpi-checkpoint-kills
                  PROPERTIES PROCESSORS 2)
set_where_defined(simulated simulated-ops simulated-models simulated-collectives installed
                  PROPERTIES COST 50)
# Without the right to mount, these take any new file in /dev/shm for their own.
set_where_defined(mpi-short-of-memory mpi-soak PROPERTIES RUN_SERIAL ON)
