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
