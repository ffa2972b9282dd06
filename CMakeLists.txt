# Builds the C++ library of docs/cpp.md. With QGEMM_PYTHON, which setup.py sets, it also builds
# libqgemm_ops.so and the _plan module.
cmake_minimum_required(VERSION 3.26)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
file(STRINGS python/qgemm/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+[.][0-9]+[.][0-9]+" version "${version}")
project(qgemm VERSION ${version} LANGUAGES CXX CUDA)

option(QGEMM_PYTHON "Build the Python package's modules, which need torch and pybind11" OFF)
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
if(QGEMM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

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
