# Adds a test for each name after `library`, which it links.
function(add_tests library)
  foreach(name ${ARGN})
    add_executable(${name}_test ${name}_test.cpp)
    target_link_libraries(${name}_test PRIVATE ${library})
    add_test(NAME ${name} COMMAND ${name}_test)
  endforeach()
endfunction()

find_package(Threads REQUIRED)
add_tests(qgemm_plan cache epilogue planner)
target_link_libraries(cache_test PRIVATE Threads::Threads)
add_tests(qgemm_kernels kernels grouped mixed sparse)
# They skip where there is no Hopper card.
set_tests_properties(kernels grouped mixed sparse PROPERTIES SKIP_RETURN_CODE 77)
