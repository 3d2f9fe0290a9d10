find_package(doctest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(tessera-test-support STATIC ${sources})
tessera_configure_target(tessera-test-support)
# Tests spend their time in the library; not optimising them halves the build.
target_compile_options(tessera-test-support PUBLIC -O0)
target_compile_definitions(tessera-test-support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
set_source_files_properties(support/files.cpp PROPERTIES
  COMPILE_DEFINITIONS TESSERA_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
tessera_group_sources(tessera-test-support)
target_include_directories(tessera-test-support PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tessera-test-support PUBLIC tessera tessera-examples doctest::doctest fmt::fmt
                                                  nlohmann_json::nlohmann_json Eigen3::Eigen)

# The linker keeps the first copy of each inline function. If that were an unoptimised test's, the
# library would run at half its speed.
function(link_library_first target)
  if(NOT BUILD_SHARED_LIBS)
    target_link_options(${target} PRIVATE "LINKER:--whole-archive,$<TARGET_FILE:tessera>,--no-whole-archive")
  endif()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *_test.cpp)
list(FILTER sources EXCLUDE REGEX "^cuda/")
set(TESSERA_TESTED_FOLDERS ".*" CACHE STRING "A pattern for the folders whose unit tests are built")
list(FILTER sources INCLUDE REGEX "^(${TESSERA_TESTED_FOLDERS})/")
add_executable(tessera-tests ${sources})
tessera_configure_target(tessera-tests)
tessera_precompile_headers(tessera-tests <doctest/doctest.h>)
target_link_libraries(tessera-tests PRIVATE tessera-test-support)
tessera_group_sources(tessera-tests)
link_library_first(tessera-tests)

# In two halves, which the sanitizers' presets run side by side.
set(second_half "*/tests/ops/*,*/tests/placements/*,*/tests/tensor/*")
add_test(NAME simulated COMMAND tessera-tests "--source-file-exclude=${second_half}")
add_test(NAME simulated-ops COMMAND tessera-tests "--source-file=${second_half}")
add_test(NAME custom-op COMMAND tessera-custom-op)
add_test(NAME bound-threads COMMAND tessera-tests --no-skip "--source-file=*/cores_test.cpp")
set_tests_properties(bound-threads PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)
add_test(NAME comparison-without-times COMMAND "${PROJECT_SOURCE_DIR}/benchmarks/compare.py" simulate
                                               --tessera true --torch true --jax true)
set_tests_properties(comparison-without-times PROPERTIES PASS_REGULAR_EXPRESSION "no time for simulate")

if(TESSERA_HAS_MPI)
  set(mpirun "${CMAKE_CURRENT_SOURCE_DIR}/support/mpirun" "${MPIEXEC_EXECUTABLE}")
  foreach(ranks 2 3 4 6)
    add_test(NAME mpi-${ranks} COMMAND ${mpirun} ${ranks} $<TARGET_FILE:tessera-tests>)
  endforeach()
endif()
include(tensor/tests.cmake)
include(collectives/tests.cmake)
include(conformance/tests.cmake)
include(examples/tests.cmake)
include(context_parallel/tests.cmake)
include(checkpoint/tests.cmake)
include(tools/tests.cmake)
include(package/tests.cmake)
include(released/tests.cmake)
include(docs/tests.cmake)
if(TESSERA_HAS_CUDA)
  include(cuda/tests.cmake)
endif()
if(TESSERA_HAS_MPI)
  include(collectives/mpich.cmake)
endif()
include(scheduling.cmake)
if(NOT TARGET emulated)
  add_custom_target(emulated VERBATIM
    COMMAND ${CMAKE_COMMAND} -E echo "The emulation needs the CUDA Toolkit and a static library."
    COMMAND ${CMAKE_COMMAND} -E false)
endif()
