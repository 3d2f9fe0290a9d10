add_executable(tessera-diagnose diagnose.cpp)
tessera_configure_target(tessera-diagnose)
target_link_libraries(tessera-diagnose PRIVATE tessera)

add_executable(tessera-run run/job_end.cpp run/job_process.cpp run/main.cpp run/options.cpp
                           run/restart_policy.cpp)
tessera_configure_target(tessera-run)
tessera_group_sources(tessera-run)
target_include_directories(tessera-run PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(tessera-run PRIVATE tessera fmt::fmt)
# It only waits, so optimising it would be a waste of the build's time.
target_compile_options(tessera-run PRIVATE -O0)

find_package(CLI11 REQUIRED)
add_library(tessera-command-line STATIC common/command_line.cpp common/flag_parser.cpp
                                        common/parallel_flags.cpp)
tessera_configure_target(tessera-command-line)
target_include_directories(tessera-command-line PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tessera-command-line PUBLIC tessera fmt::fmt PRIVATE CLI11::CLI11)
target_compile_options(tessera-command-line PRIVATE -O0)

# These read flags and call the library, so they are not optimised either.
foreach(name generate plan train)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${name}/*.cpp)
  add_executable(tessera-${name} ${sources})
  tessera_configure_target(tessera-${name})
  tessera_group_sources(tessera-${name})
  target_link_libraries(tessera-${name} PRIVATE tessera-command-line tessera-models
                                                nlohmann_json::nlohmann_json)
  target_compile_options(tessera-${name} PRIVATE -O0)
  tessera_link_library_first(tessera-${name} tessera-models)
endforeach()
