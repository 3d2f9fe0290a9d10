# The decoder, its configs and its text: a library of its own, so that others need no PCRE2.

find_path(TESSERA_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(TESSERA_PCRE2_LIBRARY pcre2-8 REQUIRED)

file(CREATE_LINK "${PROJECT_SOURCE_DIR}/models" "${include_root}/tessera/models" SYMBOLIC)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" models/*.cpp)
add_library(tessera-models ${sources})
add_library(Tessera::models ALIAS tessera-models)
set_target_properties(tessera-models PROPERTIES EXPORT_NAME models)
tessera_configure_target(tessera-models)
tessera_precompile_headers(tessera-models)
target_include_directories(tessera-models SYSTEM PRIVATE "${TESSERA_PCRE2_INCLUDE_DIR}"
                                                         "${TESSERA_UTF8PROC_INCLUDE_DIR}")
target_link_libraries(tessera-models PUBLIC tessera PRIVATE fmt::fmt
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  "$<BUILD_INTERFACE:${TESSERA_PCRE2_LIBRARY}>" $<INSTALL_INTERFACE:Tessera::pcre2>
  "$<BUILD_INTERFACE:${TESSERA_UTF8PROC_LIBRARY}>" $<INSTALL_INTERFACE:Tessera::utf8proc>)
tessera_group_sources(tessera-models)
