#include "kernels/common/launch.h"

#include <stdexcept>
#include <string>

#include "plan/tile.h"

namespace qgemm {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("qgemm could not ") + action + ": " +
                           cudaGetErrorString(status));
}

void SmemLimit::raise(const void* kernel, int device) {
  if (devices_.load(std::memory_order_acquire) >> device & 1) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kWholeSm),
        "reserve shared memory");
  devices_.fetch_or(uint64_t(1) << device, std::memory_order_release);
}

void launch_dependent(const void* kernel, const Launch& launch, const void* params) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {launch.cluster.x, launch.cluster.y, launch.cluster.z};
  const bool clustered = launch.cluster.x * launch.cluster.y * launch.cluster.z > 1;
  const cudaLaunchConfig_t config{launch.grid,   launch.block, size_t(launch.smem_bytes),
                                  launch.stream, attributes,   clustered ? 2u : 1u};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

CUtensorMap describe_operand(const void* data, int rows, int k, int64_t pitch, int box_rows, int knobs) {
  // Found at run time, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                           cudaEnableDefault),
          "find the driver's TMA encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();

  CUtensorMap map;
  const cuuint64_t shape[] = {cuuint64_t(k), cuuint64_t(rows)}, strides[] = {cuuint64_t(pitch)};
  const cuuint32_t box[] = {kStep, cuuint32_t(box_rows)}, every[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), shape, strides, box,
             every, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             knobs & 1 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("qgemm could not describe an operand for TMA: driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace qgemm
