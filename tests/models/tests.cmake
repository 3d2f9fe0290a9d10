# For scripts/compare_tokenizers.py.
add_executable(tessera-tokenize EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/tokenize.cpp")
tessera_configure_target(tessera-tokenize)
target_link_libraries(tessera-tokenize PRIVATE tessera-models)
