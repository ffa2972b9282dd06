#include <mutex>

#include "plan/tile.h"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

constexpr int kMostDevices = 64;

// Never launched: the occupancy calculator needs a kernel to ask about.
__global__ void fill_an_sm() {}

Device measure() {
  allow_whole_smem(reinterpret_cast<const void*>(fill_an_sm));
  Device device{};
  for (unsigned size = 1; size <= kLargestCluster; ++size) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{size, 128, kWholeSm, nullptr, &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&device.clusters[size - 1], fill_an_sm, &config),
          "count the device's clusters");
  }
  return device;
}

}  // namespace

std::string driver_obstacle() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version / 1000 >= CUDART_VERSION / 1000) return "";
  return "the native library was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
         ", and this driver stops at CUDA " + std::to_string(version / 1000);
}

bool is_hopper(int index) {
  static const uint64_t hoppers = [] {
    uint64_t found = 0;
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) return found;  // the driver is too old
    for (int i = 0; i < count && i < kMostDevices; ++i) {
      int major = 0;
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, i);
      found |= uint64_t(major == 9) << i;
    }
    return found;
  }();
  return index >= 0 && index < kMostDevices && (hoppers >> index & 1);
}

const Context& current_context() {
  static std::once_flag measured[kMostDevices];
  static Context contexts[kMostDevices];
  int index = 0;
  check(cudaGetDevice(&index), "find the current device");
  std::call_once(measured[index], [&] { contexts[index] = {index, measure()}; });
  return contexts[index];
}

}  // namespace qgemm
