# The examples as a user runs them.

add_test(NAME program-recommender COMMAND tessera-recommender)
# Guessing gives 0.56, and knowing only the popular items about 0.15.
set_tests_properties(program-recommender PROPERTIES PASS_REGULAR_EXPRESSION "step 200: loss 0\\.[01]")
add_test(NAME program-encode COMMAND "${CMAKE_CURRENT_LIST_DIR}/encode.sh" $<TARGET_FILE_DIR:tessera-encode>)
if(TARGET tessera-flow)
  add_test(NAME program-images COMMAND "${CMAKE_CURRENT_LIST_DIR}/images.sh" $<TARGET_FILE_DIR:tessera-flow>)
endif()
