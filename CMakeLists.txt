# Builds libqgemm_ops.so, the _plan module and the C++ tests. setup.py drives it; see
# docs/development.md for using it directly.
cmake_minimum_required(VERSION 3.26)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
project(qgemm LANGUAGES CXX CUDA)

option(QGEMM_TESTS "Build the C++ tests" OFF)
set(QGEMM_TORCH_DIR "" CACHE PATH "torch's package folder, for its headers; by default Python's")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall>)

find_package(CUDAToolkit 12.8 REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds a package's folder without importing it.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the package ${name}, which ${Python_EXECUTABLE} lacks.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

include(third_party/cutlass.cmake)
add_subdirectory(csrc)
if(QGEMM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
