file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tessera-bench ${sources})
tessera_configure_target(tessera-bench)
target_link_libraries(tessera-bench PRIVATE tessera-examples)
set_source_files_properties(arithmetic_floor.cpp PROPERTIES COMPILE_OPTIONS "${TESSERA_KERNEL_FLAGS}")

add_executable(tessera-ring-memory ring_memory/main.cpp)
tessera_configure_target(tessera-ring-memory)
target_link_libraries(tessera-ring-memory PRIVATE tessera)
