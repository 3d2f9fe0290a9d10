# The example programs as a user runs them, simulated and under the launcher.

foreach(script generate train resume export warnings bad_input)
  set(command "${CMAKE_CURRENT_LIST_DIR}/${script}.sh" $<TARGET_FILE_DIR:tessera-train>)
  add_test(NAME program-${script} COMMAND ${command})
  if(TESSERA_HAS_MPI)
    add_test(NAME mpi-program-${script} COMMAND ${command} "${MPIEXEC_EXECUTABLE}")
  endif()
endforeach()
add_test(NAME program-recommender COMMAND tessera-recommender)
# Guessing gives 0.56, and knowing only the popular items about 0.15.
set_tests_properties(program-recommender PROPERTIES PASS_REGULAR_EXPRESSION "step 200: loss 0\\.[01]")
add_test(NAME program-plan COMMAND "${CMAKE_CURRENT_LIST_DIR}/plan.sh" $<TARGET_FILE_DIR:tessera-plan>)
add_test(NAME program-encode COMMAND "${CMAKE_CURRENT_LIST_DIR}/encode.sh" $<TARGET_FILE_DIR:tessera-encode>)
