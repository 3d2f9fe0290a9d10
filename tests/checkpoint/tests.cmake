# Jobs that are killed while they save, a save on many ranks, and the fuzz target of the readers.

set(here "${CMAKE_CURRENT_LIST_DIR}")

function(add_checkpoint_program name)
  add_executable(${name} ${ARGN} support/files.cpp)
  tessera_configure_target(${name})
  target_compile_options(${name} PRIVATE -O0)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE tessera fmt::fmt nlohmann_json::nlohmann_json)
endfunction()

add_checkpoint_program(tessera-checkpoint-kills "${here}/kills.cpp")
add_test(NAME checkpoint-kills COMMAND tessera-checkpoint-kills 20)
if(TESSERA_HAS_MPI)
  add_test(NAME mpi-checkpoint-kills COMMAND tessera-checkpoint-kills 2 ${mpirun} 3)
endif()

add_checkpoint_program(tessera-checkpoint-many-ranks "${here}/many_ranks.cpp")
add_test(NAME checkpoint-16-ranks COMMAND tessera-checkpoint-many-ranks 16)
add_test(NAME checkpoint-2048-ranks CONFIGURATIONS long COMMAND tessera-checkpoint-many-ranks 2048)

add_checkpoint_program(tessera-mutate-readers "${here}/fuzz_readers.cpp" "${here}/mutate.cpp"
                       support/dice.cpp)
add_test(NAME checkpoint-mutations COMMAND tessera-mutate-readers)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_checkpoint_program(tessera-fuzz-readers "${here}/fuzz_readers.cpp")
  target_link_options(tessera-fuzz-readers PRIVATE -fsanitize=fuzzer)
endif()
