add_library(tessera-runner OBJECT conformance/main.cpp conformance/ops.cpp conformance/step.cpp
                                  conformance/field_steps.cpp conformance/indexing_steps.cpp
                                  conformance/math_steps.cpp)
tessera_configure_target(tessera-runner)
target_compile_options(tessera-runner PRIVATE -O0)
target_include_directories(tessera-runner PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tessera-runner PUBLIC tessera PRIVATE nlohmann_json::nlohmann_json)

add_executable(tessera-conformance conformance/default_device.cpp)
tessera_configure_target(tessera-conformance)
target_link_libraries(tessera-conformance PRIVATE tessera-runner)
tessera_link_library_first(tessera-conformance)
