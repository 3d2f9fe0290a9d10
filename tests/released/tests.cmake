# Programs that were written against the first release. They are never edited, so that a change
# which breaks a user's program breaks one of them. CI compares them with SHA256SUMS.

foreach(name tutorial custom_op strict_mode own_names)
  add_executable(tessera-released-${name} "${CMAKE_CURRENT_LIST_DIR}/${name}.cpp")
  tessera_configure_target(tessera-released-${name})
  target_compile_options(tessera-released-${name} PRIVATE -O0)
  target_link_libraries(tessera-released-${name} PRIVATE tessera)
  add_test(NAME released-${name} COMMAND tessera-released-${name})
endforeach()
add_test(NAME released-tutorial-on-six COMMAND tessera-released-tutorial 3)
set_tests_properties(released-tutorial-on-six PROPERTIES ENVIRONMENT TESSERA_RANKS=6)

set(flags "${CMAKE_CURRENT_LIST_DIR}/flags.sh" $<TARGET_FILE_DIR:tessera-train>)
add_test(NAME released-flags COMMAND ${flags})

if(TESSERA_HAS_MPI)
  add_test(NAME mpi-released-tutorial COMMAND ${mpirun} 2 $<TARGET_FILE:tessera-released-tutorial> 2)
  foreach(name custom_op strict_mode)
    add_test(NAME mpi-released-${name} COMMAND ${mpirun} 2 $<TARGET_FILE:tessera-released-${name}>)
  endforeach()
  add_test(NAME mpi-released-flags COMMAND ${flags} ${mpirun} 2)
endif()
