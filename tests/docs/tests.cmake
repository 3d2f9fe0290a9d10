# The manual's links lead somewhere, its code compiles, and its whole programs print what it shows.

add_test(NAME docs-links COMMAND "${CMAKE_CURRENT_LIST_DIR}/links.py" "${PROJECT_SOURCE_DIR}")

set(extracted "${CMAKE_CURRENT_BINARY_DIR}/docs")
set(programs tutorial programs)
list(TRANSFORM programs REPLACE "(.+)" "${extracted}/\\1.cpp" OUTPUT_VARIABLE program_sources)
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
# The test `installed` builds the program of language-models.md.
add_custom_command(OUTPUT "${extracted}/fragments.cpp" "${extracted}/readme.cpp" "${extracted}/language-models.cpp" ${program_sources}
  COMMAND "${CMAKE_CURRENT_LIST_DIR}/extract.py" "${PROJECT_SOURCE_DIR}" "${extracted}"
  DEPENDS "${CMAKE_CURRENT_LIST_DIR}/extract.py" "${PROJECT_SOURCE_DIR}/README.md" ${pages})
add_custom_target(tessera-docs-sources DEPENDS "${extracted}/fragments.cpp")

add_custom_command(OUTPUT "${extracted}/idioms.cpp"
  COMMAND "${CMAKE_CURRENT_LIST_DIR}/idioms.py" "${PROJECT_SOURCE_DIR}/docs/pytorch.md"
          "${extracted}/idioms.cpp"
  DEPENDS docs/idioms.py docs/idioms.json "${PROJECT_SOURCE_DIR}/docs/pytorch.md")

foreach(name IN LISTS programs ITEMS idioms)
  add_executable(tessera-docs-${name} "${extracted}/${name}.cpp")
  tessera_configure_target(tessera-docs-${name})
  target_compile_options(tessera-docs-${name} PRIVATE -O0)
  target_link_libraries(tessera-docs-${name} PRIVATE tessera)
  add_dependencies(tessera-docs-${name} tessera-docs-sources)
  set_target_properties(tessera-docs-${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()
target_link_libraries(tessera-docs-programs PRIVATE tessera-models)
add_test(NAME docs-idioms COMMAND tessera-docs-idioms)
add_test(NAME docs-programs COMMAND "${CMAKE_CURRENT_LIST_DIR}/outputs.py" $<TARGET_FILE:tessera-docs-programs>
                                    "${PROJECT_SOURCE_DIR}/README.md" ${pages})

target_include_directories(tessera-docs-idioms PRIVATE "${PROJECT_SOURCE_DIR}")

if(TESSERA_HAS_MPI)
  add_test(NAME mpi-docs-idioms COMMAND ${mpirun} 4 $<TARGET_FILE:tessera-docs-idioms>)
  add_test(NAME mpi-docs-tutorial COMMAND ${mpirun} 2 $<TARGET_FILE:tessera-docs-tutorial> 2)

  add_library(tessera-docs-fragments OBJECT "${extracted}/fragments.cpp")
  target_compile_options(tessera-docs-fragments PRIVATE -w)
  target_link_libraries(tessera-docs-fragments PRIVATE tessera-test-support MPI::MPI_CXX)
  add_dependencies(tessera-docs-fragments tessera-docs-sources)
  set_target_properties(tessera-docs-fragments PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
