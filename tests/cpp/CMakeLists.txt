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
add_tests(qgemm_kernels kernels extended grouped mixed sparse)
# They skip where there is no Hopper card.
set_tests_properties(kernels extended grouped mixed sparse PROPERTIES SKIP_RETURN_CODE 77)

add_tests(qgemm_kernels library ptr_array)
target_link_libraries(library_test PRIVATE qgemm)

# The example is a project of its own, which knows only the installed copy.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
set(example "${CMAKE_CURRENT_BINARY_DIR}/example")
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}"
                              --component library --prefix "${prefix}")
add_test(NAME example_builds COMMAND "${CMAKE_CTEST_COMMAND}"
         --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${example}"
         --build-generator "${CMAKE_GENERATOR}" --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
         --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                         "-DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..")
add_test(NAME example COMMAND "${example}/example")
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(example_builds PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP built)
set_tests_properties(example PROPERTIES FIXTURES_REQUIRED built)
set_tests_properties(example ptr_array PROPERTIES SKIP_RETURN_CODE 77)
