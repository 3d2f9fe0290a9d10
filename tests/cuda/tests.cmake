file(GLOB sources CONFIGURE_DEPENDS cuda/*_test.cpp)
add_library(tessera-cuda-cases OBJECT ${sources} cuda/support.cpp)
tessera_configure_target(tessera-cuda-cases)
target_include_directories(tessera-cuda-cases SYSTEM PRIVATE "${TESSERA_RANDOM123_INCLUDE_DIR}")
target_link_libraries(tessera-cuda-cases PUBLIC tessera-test-support)
tessera_group_sources(tessera-cuda-cases)

add_executable(tessera-cuda-tests $<TARGET_OBJECTS:tessera-cuda-cases>)
target_link_libraries(tessera-cuda-tests PRIVATE tessera-test-support)
add_test(NAME gpu COMMAND tessera-cuda-tests --abort-after=1)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no NVIDIA driver;no GPU can be used")

add_executable(tessera-cuda-libraries cuda/libraries.cpp)
tessera_configure_target(tessera-cuda-libraries)
target_compile_options(tessera-cuda-libraries PRIVATE ${TESSERA_CUDA_FLAGS}
                       $<$<BOOL:${TESSERA_HAS_NCCL}>:-DTESSERA_HAS_NCCL>)
target_link_libraries(tessera-cuda-libraries PRIVATE tessera)
add_test(NAME gpu-libraries COMMAND tessera-cuda-libraries)

add_test(NAME gpu-refused COMMAND tessera-train --device cuda --steps 1)
set_tests_properties(gpu-refused PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=
                     PASS_REGULAR_EXPRESSION "cuda: .*use the device cpu")

if(BUILD_SHARED_LIBS)
  return()
endif()
add_custom_target(emulated)

# The emulation: the kernels as the host's compiler builds them, and doubles of NVIDIA's libraries.
# Its objects come first in a link, so the linker takes from the library all but nvcc's objects.
set(all_kernels "${CMAKE_CURRENT_BINARY_DIR}/emulated_kernels.cpp")
file(CONFIGURE OUTPUT "${all_kernels}"
     CONTENT "#include \"tests/cuda/emulation/shim.h\"\n${TESSERA_ALL_KERNELS}")
# A misaligned access is an error on a GPU, so here it traps.
set_source_files_properties("${all_kernels}" PROPERTIES COMPILE_OPTIONS
  "-O1;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-Wno-unknown-pragmas")

file(GLOB doubles CONFIGURE_DEPENDS cuda/emulation/*.cpp)
if(NOT TESSERA_HAS_NCCL)
  list(FILTER doubles EXCLUDE REGEX "/nccl_[a-z_]*.cpp$")
endif()
add_library(tessera-emulation OBJECT ${doubles} "${all_kernels}")
tessera_configure_target(tessera-emulation)
target_compile_options(tessera-emulation PUBLIC ${TESSERA_CUDA_FLAGS})
target_include_directories(tessera-emulation PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(tessera-emulation SYSTEM PRIVATE "${TESSERA_RANDOM123_INCLUDE_DIR}")
target_link_libraries(tessera-emulation PUBLIC tessera)
tessera_group_sources(tessera-emulation)

# add_emulated(NAME SOURCES...): a program whose GPUs are emulated.
function(add_emulated name)
  add_executable(${name}-emulated ${ARGN})
  tessera_configure_target(${name}-emulated)
  target_link_libraries(${name}-emulated PRIVATE tessera-emulation)
  # The library looks for cuBLAS and NCCL in the process before it loads them.
  set_target_properties(${name}-emulated PROPERTIES ENABLE_EXPORTS ON)
  add_dependencies(emulated ${name}-emulated)
endfunction()

add_emulated(tessera-conformance cuda/default_device.cpp $<TARGET_OBJECTS:tessera-runner>)
foreach(program tessera-train tessera-generate tessera-packed-attention tessera-bench)
  add_emulated(${program} $<TARGET_OBJECTS:${program}>)
  target_link_libraries(${program}-emulated PRIVATE tessera-models tessera-command-line)
endforeach()
add_emulated(tessera-cuda-scenes cuda/emulated/scenes.cpp)
add_emulated(tessera-cuda-tests $<TARGET_OBJECTS:tessera-cuda-cases> cuda/emulated/emulation_test.cpp
             cuda/emulated/waits_test.cpp cuda/emulated/costs_test.cpp)
target_link_libraries(tessera-cuda-tests-emulated PRIVATE tessera-test-support)

# The cache hides accesses out of bounds, and doing without it hides missing waits.
add_test(NAME emulated COMMAND tessera-cuda-tests-emulated)
add_test(NAME emulated-uncached COMMAND tessera-cuda-tests-emulated)
set_tests_properties(emulated-uncached PROPERTIES
                     ENVIRONMENT "TESSERA_CUDA_CACHE=0;EMULATED_MOST_BLOCKS=3;EMULATED_AMPERE=1")
add_test(NAME emulated-programs COMMAND "${CMAKE_CURRENT_LIST_DIR}/programs.sh"
         $<TARGET_FILE_DIR:tessera-train> -emulated)
set(scenes "${CMAKE_CURRENT_LIST_DIR}/emulated/scenes.sh" $<TARGET_FILE:tessera-cuda-scenes-emulated>)
if(NOT TESSERA_HAS_MPI OR NOT TESSERA_HAS_NCCL)
  add_test(NAME emulated-scenes COMMAND ${scenes})
  return()
endif()
add_test(NAME emulated-scenes COMMAND ${scenes} ${mpirun})

# add_emulated_job(NAME RANKS SETTINGS...)
function(add_emulated_job name ranks)
  add_test(NAME ${name} COMMAND ${mpirun} ${ranks} $<TARGET_FILE:tessera-cuda-tests-emulated>)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARGN}")
endfunction()

add_emulated_job(emulated-nccl-2 2)
add_emulated_job(emulated-nccl-3 3 TESSERA_CHECK_NCCL=1 TESSERA_NCCL_SUMS=0)
add_emulated_job(emulated-nccl-4 4)
add_test(NAME emulated-nccl-uncached COMMAND ${mpirun} 4 $<TARGET_FILE:tessera-cuda-tests-emulated>
                                             --source-file=*/costs_test.cpp)
set_tests_properties(emulated-nccl-uncached PROPERTIES ENVIRONMENT TESSERA_CUDA_CACHE=0)
# Before 2.26, NCCL cannot order the launches of several streams.
add_test(NAME emulated-old-nccl COMMAND ${mpirun} 4 $<TARGET_FILE:tessera-cuda-tests-emulated>
                                        --source-file=*/training_test.cpp,*/messages_test.cpp)
set_tests_properties(emulated-old-nccl PROPERTIES ENVIRONMENT EMULATED_NCCL=22501)
foreach(ranks 6 8)
  add_test(NAME emulated-nccl-pipelines-${ranks} CONFIGURATIONS long
           COMMAND ${mpirun} ${ranks} $<TARGET_FILE:tessera-cuda-tests-emulated> --no-skip
                   --source-file=*/pipeline_test.cpp)
endforeach()
add_emulated_job(emulated-shared-gpus 3 EMULATED_GPUS=2)
add_emulated_job(emulated-without-nccl 2 TESSERA_USE_NCCL=0)
