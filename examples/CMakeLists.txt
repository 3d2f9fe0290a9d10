add_subdirectory(text)
find_package(CLI11 REQUIRED)

# tessera-train learns the project's own manual unless it is given a text.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
set(manual "")
foreach(page "${PROJECT_SOURCE_DIR}/README.md" ${pages})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  file(READ "${page}" bytes HEX)
  string(APPEND manual "${bytes}")
endforeach()
string(REGEX REPLACE "(..)" "\\\\x\\1" manual "${manual}")
configure_file(common/manual_text.cpp.in manual_text.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS models/*.cpp common/*.cpp)
add_library(tessera-examples STATIC ${sources} "${CMAKE_CURRENT_BINARY_DIR}/manual_text.cpp")
tessera_configure_target(tessera-examples)
tessera_precompile_headers(tessera-examples)
target_link_libraries(tessera-examples PUBLIC tessera tessera-text PRIVATE CLI11::CLI11)

foreach(name generate plan train)
  add_executable(tessera-${name} ${name}.cpp)
  tessera_configure_target(tessera-${name})
  target_link_libraries(tessera-${name} PRIVATE tessera-examples)
endforeach()

add_executable(tessera-encode encoders/main.cpp)
tessera_configure_target(tessera-encode)
target_link_libraries(tessera-encode PRIVATE tessera-examples)

# These only read flags or call ops, and optimising them would take longer than compiling the models.
set_source_files_properties(generate.cpp plan.cpp train.cpp encoders/main.cpp common/flag_parser.cpp
  common/train_flags.cpp common/export_folder.cpp common/run_outputs.cpp
  PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
tessera_group_sources(tessera-examples)

add_executable(tessera-packed-attention packed_attention.cpp)
tessera_configure_target(tessera-packed-attention)
target_link_libraries(tessera-packed-attention PRIVATE tessera)

add_executable(tessera-custom-op custom_op.cpp)
tessera_configure_target(tessera-custom-op)
target_link_libraries(tessera-custom-op PRIVATE tessera)

add_executable(tessera-recommender recommender.cpp)
tessera_configure_target(tessera-recommender)
target_link_libraries(tessera-recommender PRIVATE tessera)
