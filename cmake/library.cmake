# The folders of the library, lowest first. Each may include only those before it.
set(TESSERA_FOLDERS base tensor placements collectives mesh dtensor ops autograd context_parallel
                    nn moe checkpoint inspect pipeline search launch interop testing)

# Links give the build tree the same <tessera/...> paths as an installed copy.
set(include_root "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${include_root}/tessera")
foreach(entry IN LISTS TESSERA_FOLDERS ITEMS tessera.h)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${entry}" "${include_root}/tessera/${entry}" SYMBOLIC)
endforeach()

list(TRANSFORM TESSERA_FOLDERS APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${patterns})

# An optional dependency has one file that uses it and one that stands in for it.
if(TESSERA_HAS_ONEDNN)
  list(FILTER sources EXCLUDE REGEX "_without_onednn.cpp$")
else()
  list(REMOVE_ITEM sources tensor/cpu/gemm_onednn.cpp tensor/cpu/correlate_onednn.cpp)
endif()
if(TESSERA_USE_FFTW)
  list(REMOVE_ITEM sources tensor/cpu/fft_eigen.cpp)
else()
  list(REMOVE_ITEM sources tensor/cpu/fft_fftw.cpp)
endif()
if(TARGET CUDA::cufft)
  list(REMOVE_ITEM sources tensor/cuda/fft_absent.cpp)
else()
  list(REMOVE_ITEM sources tensor/cuda/fft_cufft.cpp)
endif()
if(TESSERA_HAS_MPI)
  list(REMOVE_ITEM sources collectives/mpi/without_mpi.cpp)
else()
  list(FILTER sources EXCLUDE REGEX "^collectives/mpi/mpi_")
endif()
if(TESSERA_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/without_cuda.cpp$")
else()
  set(with_cuda ${sources})
  list(FILTER with_cuda INCLUDE REGEX "^(tensor/cuda|collectives/(cuda|nccl))/")
  list(FILTER with_cuda EXCLUDE REGEX "/without_cuda.cpp$")
  list(REMOVE_ITEM sources ${with_cuda})
endif()
if(TESSERA_HAS_NCCL)
  list(REMOVE_ITEM sources collectives/nccl/without_nccl.cpp)
else()
  list(FILTER sources EXCLUDE REGEX "^collectives/nccl/nccl_")
endif()

add_library(tessera ${sources})
add_library(Tessera::tessera ALIAS tessera)
tessera_configure_target(tessera)
tessera_precompile_headers(tessera)
# From version 12 on, GCC stores small structs word by word and loads them back as one vector. The
# processor cannot forward such stores, and waits for them. The kernels turn this on again.
target_compile_options(tessera PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC clears structs of a few hundred bytes with `rep stos`, which is slower to start than a call
  # of memset is to finish.
  target_compile_options(tessera PRIVATE -mstringop-strategy=libcall)
endif()
target_include_directories(tessera PUBLIC "$<BUILD_INTERFACE:${include_root}>")
target_include_directories(tessera SYSTEM PRIVATE "${TESSERA_RANDOM123_INCLUDE_DIR}"
                                                  "${TESSERA_UTF8PROC_INCLUDE_DIR}")
target_compile_definitions(tessera PRIVATE EIGEN_DONT_PARALLELIZE)
target_link_libraries(tessera PRIVATE Threads::Threads OpenMP::OpenMP_CXX fmt::fmt)
target_link_libraries(tessera PRIVATE "$<BUILD_INTERFACE:${TESSERA_UTF8PROC_LIBRARY}>"
                                      $<INSTALL_INTERFACE:Tessera::utf8proc>)
# These are only headers, so an installed library does not need them.
foreach(headers Eigen3::Eigen nlohmann_json::nlohmann_json Boost::headers range-v3::range-v3)
  target_link_libraries(tessera PRIVATE $<BUILD_INTERFACE:${headers}>)
endforeach()
if(TESSERA_HAS_ONEDNN)
  target_include_directories(tessera SYSTEM PRIVATE "${TESSERA_ONEDNN_INCLUDE_DIR}")
  target_link_libraries(tessera PRIVATE "$<BUILD_INTERFACE:${TESSERA_ONEDNN_LIBRARY}>"
                                        $<INSTALL_INTERFACE:Tessera::onednn>)
endif()
if(TESSERA_USE_FFTW)
  target_include_directories(tessera SYSTEM PRIVATE "${TESSERA_FFTW_INCLUDE_DIR}")
  target_link_libraries(tessera PRIVATE
    "$<BUILD_INTERFACE:${TESSERA_FFTW_LIBRARY}>" $<INSTALL_INTERFACE:Tessera::fftw>
    "$<BUILD_INTERFACE:${TESSERA_FFTWF_LIBRARY}>" $<INSTALL_INTERFACE:Tessera::fftwf>)
endif()
if(TESSERA_HAS_MPI)
  target_link_libraries(tessera PRIVATE MPI::MPI_CXX)
endif()
if(TESSERA_HAS_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_library.cmake)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/cpu_features.cmake)
set(kernels ${sources})
list(FILTER kernels INCLUDE REGEX "^tensor/cpu/")
list(REMOVE_ITEM kernels tensor/cpu/processor_check.cpp tensor/cpu/fft_fftw.cpp)
tessera_merge_sources(tessera kernels)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${TESSERA_KERNEL_FLAGS}"
                                                  SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(tensor/cpu/processor_check.cpp PROPERTIES
  COMPILE_DEFINITIONS "TESSERA_CPU_FEATURES=${TESSERA_CPU_FEATURES}")
# Nothing calls the check, so a static link must be told to keep it.
target_link_options(tessera INTERFACE "LINKER:--undefined=tessera_check_processor")
tessera_group_sources(tessera)
