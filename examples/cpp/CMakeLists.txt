cmake_minimum_required(VERSION 3.26)
project(qgemm_example LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
find_package(qgemm REQUIRED)

add_executable(example example.cpp)
target_link_libraries(example PRIVATE qgemm::qgemm CUDA::cudart_static)
