find_path(TESSERA_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(TESSERA_PCRE2_LIBRARY pcre2-8 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tessera-text STATIC ${sources})
tessera_configure_target(tessera-text)
target_include_directories(tessera-text PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(tessera-text SYSTEM PRIVATE "${TESSERA_PCRE2_INCLUDE_DIR}")
target_link_libraries(tessera-text PUBLIC tessera fmt::fmt nlohmann_json::nlohmann_json
                                   PRIVATE "${TESSERA_PCRE2_LIBRARY}")
tessera_group_sources(tessera-text)
