#include "sm90/launch.h"

#include <stdexcept>
#include <string>

#include "plan/tile.h"
#include "sm90/device.h"

namespace qgemm {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("qgemm could not ") + action + ": " +
                           cudaGetErrorString(status));
}

void* driver_function(const char* name, int version) {
  void* address = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault))
    cudaGetLastError();
  return address;
}

thread_local std::string* launch_trace = nullptr;

void allow_whole_smem(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kWholeSm),
        "reserve shared memory");
}

void SmemLimit::raise(const void* kernel) {
  const int index = current_context().index;
  const uint64_t bit = index < 64 ? uint64_t(1) << index : 0;
  if (contexts_.load(std::memory_order_acquire) & bit) return;
  allow_whole_smem(kernel);
  contexts_.fetch_or(bit, std::memory_order_release);
}

void launch_dependent(const void* kernel, const Launch& launch, const void* params) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {launch.cluster.x, launch.cluster.y, launch.cluster.z};
  const bool clustered = launch.cluster.x * launch.cluster.y * launch.cluster.z > 1;
  const cudaLaunchConfig_t config{launch.grid,   launch.cta, size_t(launch.smem_bytes),
                                  launch.stream, attributes, clustered ? 2u : 1u};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace qgemm
