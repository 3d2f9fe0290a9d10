file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tessera-bench ${sources})
tessera_configure_target(tessera-bench)
target_link_libraries(tessera-bench PRIVATE tessera-examples)
