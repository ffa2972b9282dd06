#include "sm90/launch.h"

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
  const cudaLaunchConfig_t config{launch.grid,   launch.cta, size_t(launch.smem_bytes),
                                  launch.stream, attributes, clustered ? 2u : 1u};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace qgemm
