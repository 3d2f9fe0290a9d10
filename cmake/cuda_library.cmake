# Adds the GPU back end to the library. Only the static runtime is linked: cuBLAS and NCCL are
# loaded on first use.

# nvcc spends most of its time on headers, once for each architecture. So it gets one file.
file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" tensor/cuda/*.cu)
set(TESSERA_ALL_KERNELS "")
foreach(file IN LISTS kernel_files)
  string(APPEND TESSERA_ALL_KERNELS
         "#include \"tessera/${file}\"  // NOLINT(bugprone-suspicious-include)\n")
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/kernels.cu" CONTENT "${TESSERA_ALL_KERNELS}")
add_library(tessera-kernels OBJECT "${PROJECT_BINARY_DIR}/kernels.cu")
target_include_directories(tessera-kernels PRIVATE "${include_root}")
target_include_directories(tessera-kernels SYSTEM PRIVATE "${TESSERA_RANDOM123_INCLUDE_DIR}")
# CMake before 3.25.2 does not know that nvcc has C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set_target_properties(tessera-kernels PROPERTIES CUDA_STANDARD 20)
# The fused attention kernels use nearly all registers, and a spill would slow them unnoticed.
target_compile_options(tessera-kernels PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills
  "$<$<BOOL:${TESSERA_WARNINGS_AS_ERRORS}>:--Werror=all-warnings;-Xptxas=--warning-as-error>")
# Every program carries the machine code.
target_compile_options(tessera-kernels PRIVATE -Xfatbin=-compress-all)
# clang-tidy reads the kernels where the emulation compiles them.
set_target_properties(tessera-kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                 EXPORT_COMPILE_COMMANDS OFF)

target_sources(tessera PRIVATE $<TARGET_OBJECTS:tessera-kernels>)
target_link_libraries(tessera PRIVATE $<LINK_ONLY:CUDA::cudart_static> ${CMAKE_DL_LIBS})

# Only the files that need them get these flags, so the others compile alike with and without CUDA.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND "-isystem" OUTPUT_VARIABLE TESSERA_CUDA_FLAGS)
if(TESSERA_HAS_NCCL AND NOT TESSERA_NCCL_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND TESSERA_CUDA_FLAGS "-isystem${TESSERA_NCCL_INCLUDE_DIR}")
endif()
get_filename_component(cublas_folder "${CUDA_cublas_LIBRARY}" DIRECTORY)
get_filename_component(nccl_folder "${TESSERA_NCCL_LIBRARY}" DIRECTORY)
set(host_side ${sources})
list(FILTER host_side INCLUDE REGEX "^(tensor/cuda|collectives/(cuda|nccl))/")
set_source_files_properties(${host_side} PROPERTIES
  COMPILE_OPTIONS "${TESSERA_CUDA_FLAGS}"
  COMPILE_DEFINITIONS
    "TESSERA_CUBLAS_FOLDER=\"${cublas_folder}\";TESSERA_NCCL_FOLDER=\"${nccl_folder}\"")
