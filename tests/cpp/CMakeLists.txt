foreach(name epilogue planner kernels grouped)
  add_executable(${name}_test ${name}_test.cpp)
  add_test(NAME ${name} COMMAND ${name}_test)
endforeach()
target_link_libraries(epilogue_test PRIVATE qgemm_plan)
target_link_libraries(planner_test PRIVATE qgemm_plan)
target_link_libraries(kernels_test PRIVATE qgemm_kernels)
target_link_libraries(grouped_test PRIVATE qgemm_kernels)
set_tests_properties(kernels grouped PROPERTIES SKIP_RETURN_CODE 77) # where there is no Hopper card
