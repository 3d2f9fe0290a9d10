# The flags of the CPU kernels, and the processor features that those flags commit to.

# Wrapping integers are part of the ops' meaning. Without errno and traps, loops vectorise.
set(TESSERA_KERNEL_FLAGS $<$<NOT:$<CONFIG:Debug>>:-O3> -fwrapv -fno-math-errno -fno-trapping-math)
if(TESSERA_CPU_ARCH)
  set(arch_flag -march=${TESSERA_CPU_ARCH})
  list(APPEND TESSERA_KERNEL_FLAGS ${arch_flag})
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about its own AVX-512 intrinsics where Eigen uses them. clang-tidy reads these
  # flags too, and knows only the second.
  list(APPEND TESSERA_KERNEL_FLAGS -Wno-maybe-uninitialized -Wno-uninitialized
                                   -Wno-unknown-warning-option)
endif()

set(TESSERA_CPU_FEATURES "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND TESSERA_KERNEL_FLAGS -mprefer-vector-width=512)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${arch_flag} -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE macros)
  foreach(feature sse4.2 avx avx2 fma bmi2 avx512f avx512bw avx512dq avx512vl avx512vbmi
                  avx512vbmi2 avx512vnni avx512bf16)
    string(TOUPPER "${feature}" macro)
    string(REPLACE "." "_" macro "${macro}")
    if(macros MATCHES "__${macro}__")
      string(APPEND TESSERA_CPU_FEATURES "TESSERA_REQUIRE(\"${feature}\") ")
    endif()
  endforeach()
endif()
