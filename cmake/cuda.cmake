# Finds the CUDA Toolkit and NCCL, and sets TESSERA_HAS_CUDA and TESSERA_HAS_NCCL.

if(TESSERA_USE_CUDA)
  # CUDA 12 brought cuBLAS's 64-bit sizes and C++20.
  find_package(CUDAToolkit 12 QUIET)
endif()
if(TESSERA_USE_CUDA AND CUDAToolkit_FOUND AND TARGET CUDA::cublas)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    # A toolkit may be too old for the host's compiler. That must not stop a build for the CPU.
    if(NOT DEFINED TESSERA_NVCC_STATUS)
      set(trial "${PROJECT_BINARY_DIR}/CMakeFiles/nvcc_trial.cu")
      file(WRITE "${trial}" "#include <span>\n")
      execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -ccbin
                              "${CMAKE_CXX_COMPILER}" -E "${trial}"
                      RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
      set(TESSERA_NVCC_STATUS "${status}" CACHE INTERNAL "0 if nvcc accepts the C++ compiler")
    endif()
    if(TESSERA_NVCC_STATUS STREQUAL "0")
      set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE FILEPATH "The CUDA compiler")
    endif()
  endif()
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(TESSERA_HAS_CUDA ON)
  endif()
endif()

if(NOT TESSERA_HAS_CUDA)
  if(TESSERA_NVCC_STATUS)
    message(STATUS "Tessera: CUDA: not used; its nvcc does not work with ${CMAKE_CXX_COMPILER}")
  else()
    message(STATUS "Tessera: CUDA: not used; GPUs need the CUDA Toolkit 12 or later")
  endif()
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Ampere, with PTX that the driver compiles for later GPUs, and Hopper with its own instructions.
  set(hopper 90a)
  if(CMAKE_VERSION VERSION_LESS 3.25.1)
    # Some older versions refuse the letter.
    set(hopper 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "80;${hopper}-real" CACHE STRING "The GPUs to compile for")
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
# The library names the runtime itself, so that its users need not enable the CUDA language.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
message(STATUS "Tessera: CUDA: ${CUDAToolkit_VERSION}, for ${CMAKE_CUDA_ARCHITECTURES}")

find_path(TESSERA_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(TESSERA_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(TESSERA_USE_NCCL AND TESSERA_NCCL_INCLUDE_DIR AND TESSERA_NCCL_LIBRARY)
  set(TESSERA_HAS_NCCL ON)
  message(STATUS "Tessera: NCCL: ${TESSERA_NCCL_LIBRARY}")
else()
  message(STATUS "Tessera: NCCL: not used; data between GPUs passes through the host")
endif()
