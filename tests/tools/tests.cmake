# tessera-run, and training that is killed and stopped under it.

set(bin $<TARGET_FILE_DIR:tessera-run>)
set(preemption "${CMAKE_CURRENT_LIST_DIR}/preemption.py" ${bin})
add_test(NAME run-restarts COMMAND "${CMAKE_CURRENT_LIST_DIR}/restarts.py" ${bin})
add_test(NAME run-preemption COMMAND ${preemption} --kills 3 --stops 2)
if(TESSERA_HAS_MPI)
  list(APPEND preemption --launcher "${MPIEXEC_EXECUTABLE}")
  add_test(NAME mpi-run-preemption COMMAND ${preemption} --kills 1 --stops 1 --ranks 2 --hurry)
  add_test(NAME mpi-run-preemption-long CONFIGURATIONS long
           COMMAND ${preemption} --kills 50 --stops 10)
  add_test(NAME mpi-run-fewer-ranks COMMAND ${preemption} --lose-a-rank --hurry)
endif()

# The programs for models, simulated and under the launcher.
foreach(script generate train fine_tune resume export warnings bad_input automatic)
  set(command "${CMAKE_CURRENT_LIST_DIR}/${script}.sh" $<TARGET_FILE_DIR:tessera-train>)
  add_test(NAME program-${script} COMMAND ${command})
  if(TESSERA_HAS_MPI)
    add_test(NAME mpi-program-${script} COMMAND ${command} "${MPIEXEC_EXECUTABLE}")
  endif()
endforeach()
add_test(NAME program-estimates COMMAND "${CMAKE_CURRENT_LIST_DIR}/estimates.py" $<TARGET_FILE:tessera-plan>)
add_test(NAME published-runs CONFIGURATIONS long
         COMMAND "${PROJECT_SOURCE_DIR}/benchmarks/published/check.py" $<TARGET_FILE:tessera-plan>)
add_test(NAME program-plan COMMAND "${CMAKE_CURRENT_LIST_DIR}/plan.sh" $<TARGET_FILE_DIR:tessera-plan>)
