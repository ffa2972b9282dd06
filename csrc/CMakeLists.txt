# The planner: no CUDA, no torch.
add_library(qgemm_plan STATIC plan/plan.cpp plan/cost.cpp plan/work.cpp)
target_include_directories(qgemm_plan PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")

# The kernels: no torch.
set(shards 24)
add_library(qgemm_kernels STATIC
  cutlass/ptr_array/launch.cpp cutlass/ptr_array/pointers.cu
  gemm/instances.cpp gemm/launch.cpp gemm/stage.cu
  moe/gemv.cu moe/layer.cpp moe/mixed_gemv.cu moe/passes.cu
  quantize/fused.cu quantize/quantize.cu quantize/weights.cu router/router.cu
  sm90/device.cu sm90/launch.cpp sm90/tensor_map.cpp wgrad/dual.cu)
target_link_libraries(qgemm_kernels PUBLIC qgemm_plan CUDA::cudart_static)
target_compile_options(qgemm_kernels PRIVATE
                       $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=--warn-on-spills>)
set_source_files_properties(gemm/instances.cpp PROPERTIES COMPILE_DEFINITIONS QGEMM_SHARDS=${shards})

# Compiles `source` into qgemm_kernels once more, under the definitions that follow.
function(add_instance name source)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE ${ARGN})
  target_compile_options(${name} PRIVATE -Xptxas=--warn-on-spills -Xfatbin=-compress-all)
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE cutlass)
  target_sources(qgemm_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

foreach(operands E4M3 Int8)
  foreach(output BF16 FP16 FP32)
    add_instance(cutlass_${operands}_${output} cutlass/collective.cu
                 QGEMM_OPERANDS=k${operands} QGEMM_OUTPUT=k${output} QGEMM_EXTENDED=false)
  endforeach()
endforeach()
set(extended_operands E4M3 E4M3 Int8 Int8)
set(extended_outputs BF16 E4M3 BF16 FP32)
foreach(operands output IN ZIP_LISTS extended_operands extended_outputs)
  add_instance(cutlass_${operands}_${output}_extended cutlass/collective.cu
               QGEMM_OPERANDS=k${operands} QGEMM_OUTPUT=k${output} QGEMM_EXTENDED=true)
endforeach()
foreach(operands E4M3 Int8)
  foreach(tokens 16 64 96 160)  # kTileTokens
    add_instance(cutlass_ptr_array_${operands}_${tokens} cutlass/ptr_array/kernel.cu
                 QGEMM_OPERANDS=k${operands} QGEMM_TOKENS=${tokens})
  endforeach()
endforeach()
add_instance(wgrad wgrad/wgrad.cu CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
math(EXPR last_shard "${shards} - 1")
foreach(shard RANGE ${last_shard})
  add_instance(shard_${shard} gemm/instances.cu
               QGEMM_SHARDS=${shards} QGEMM_SHARD=${shard} CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
endforeach()

add_subdirectory(library)
if(NOT QGEMM_PYTHON)
  return()
endif()

find_python_package(pybind11 pybind11_package)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_package}/share/cmake/pybind11")
pybind11_add_module(_plan NO_EXTRAS plan/bindings.cpp)
target_link_libraries(_plan PRIVATE qgemm_plan)

# The ops. They use only torch's stable ABI, so they need its headers but none of its libraries.
# An empty stand-in makes the loader look up that ABI in the libtorch_cuda.so already in memory.
if(NOT QGEMM_TORCH_DIR)
  find_python_package(torch QGEMM_TORCH_DIR)
endif()
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(torch_cuda SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")

add_library(qgemm_ops MODULE
  torch/abi/dispatch.cpp torch/abi/errors.cpp torch/abi/view.cpp
  torch/controls.cpp torch/foreach.cpp torch/fused.cpp torch/grouped.cpp torch/linear.cpp
  torch/mixed.cpp torch/mlp.cpp torch/quantize.cpp torch/router.cpp torch/scaled_mm.cpp
  torch/sparse.cpp torch/wgrad.cpp)
target_include_directories(qgemm_ops SYSTEM PRIVATE "${QGEMM_TORCH_DIR}/include")
target_compile_definitions(qgemm_ops PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(qgemm_ops PRIVATE qgemm_kernels ${CMAKE_DL_LIBS}
                      -Wl,--no-as-needed torch_cuda -Wl,--as-needed)
set_property(SOURCE torch/abi/errors.cpp PROPERTY INCLUDE_DIRECTORIES
             ${pybind11_INCLUDE_DIR} ${Python_INCLUDE_DIRS})
set_target_properties(qgemm_ops PROPERTIES SKIP_BUILD_RPATH ON)

set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_property(TARGET qgemm_ops _plan APPEND PROPERTY LINK_OPTIONS "LINKER:--version-script=${exports}")
set_property(TARGET qgemm_ops _plan APPEND PROPERTY LINK_DEPENDS "${exports}")
install(TARGETS qgemm_ops _plan LIBRARY DESTINATION qgemm COMPONENT python)
