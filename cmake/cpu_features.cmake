# The flags of the CPU kernels, and the processor features that those flags commit to.

# Wrapping integers are part of the ops' meaning. Without errno and traps, loops vectorise.
set(TESSERA_KERNEL_FLAGS $<$<NOT:$<CONFIG:Debug>>:-O3> -fwrapv -fno-math-errno -fno-trapping-math
                         -ffp-contract=fast -ftree-slp-vectorize)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about its own AVX-512 intrinsics where Eigen uses them. clang-tidy reads these
  # flags too, and knows only the second.
  list(APPEND TESSERA_KERNEL_FLAGS -Wno-maybe-uninitialized -Wno-uninitialized
                                   -Wno-unknown-warning-option)
else()
  # Clang warns of each `omp simd` loop that it leaves scalar, as for 64-bit products.
  list(APPEND TESSERA_KERNEL_FLAGS -Wno-pass-failed)
endif()

set(TESSERA_CPU_FEATURES "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(TESSERA_CPU_ARCH)
    set(arch_flag -march=${TESSERA_CPU_ARCH})
  endif()
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${arch_flag} -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE macros RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "TESSERA_CPU_ARCH is \"${TESSERA_CPU_ARCH}\", which the compiler's -march "
                        "does not take; use native, x86-64, x86-64-v3 or x86-64-v4")
  endif()
  # -march would allow instructions that no list keeps up with. So the kernels get the baseline and
  # just those features of the architecture that the start-up check then asks for.
  list(APPEND TESSERA_KERNEL_FLAGS -march=x86-64 -mprefer-vector-width=512)
  foreach(feature sse3 ssse3 sse4.1 sse4.2 popcnt avx f16c fma avx2 bmi bmi2 avx512f avx512bw
                  avx512dq avx512vl)
    string(TOUPPER "${feature}" macro)
    string(REPLACE "." "_" macro "${macro}")
    if(macros MATCHES "__${macro}__")
      list(APPEND TESSERA_KERNEL_FLAGS -m${feature})
      string(APPEND TESSERA_CPU_FEATURES "TESSERA_REQUIRE(\"${feature}\") ")
    endif()
  endforeach()
  # Not every compiler's builtin knows this one.
  string(REPLACE "TESSERA_REQUIRE(\"f16c\")" "TESSERA_REQUIRE_F16C" TESSERA_CPU_FEATURES
         "${TESSERA_CPU_FEATURES}")
  if(TESSERA_CPU_ARCH AND NOT TESSERA_CPU_ARCH MATCHES "^x86-64")
    list(APPEND TESSERA_KERNEL_FLAGS -mtune=${TESSERA_CPU_ARCH})
  endif()
elseif(TESSERA_CPU_ARCH AND NOT TESSERA_CPU_ARCH STREQUAL "native")
  # Elsewhere nothing is checked at start-up, so only an explicit choice leaves the baseline.
  list(APPEND TESSERA_KERNEL_FLAGS -march=${TESSERA_CPU_ARCH})
endif()

# A library that starts before ours must not be bound to the kernels' copies of standard templates.
if(BUILD_SHARED_LIBS)
  file(CONFIGURE OUTPUT hidden_symbols.map
       CONTENT "{ local: _ZSt*; _ZNSt*; _ZNKSt*; _ZN9__gnu_cxx*; _ZN12TesseraEigen*; _ZNK12TesseraEigen*; };\n")
  target_link_options(tessera PRIVATE
                      "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/hidden_symbols.map")
endif()
