#include <cuda.h>

#include <cctype>
#include <cstring>
#include <map>
#include <mutex>

#include "plan/tile.h"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

constexpr int kMostDevices = 64;

// Never launched: the occupancy calculator needs a kernel to ask about.
__global__ void fill_an_sm() {}

CUcontext driver_context() {
  static const auto get_current = QGEMM_DRIVER_FUNCTION(cuCtxGetCurrent, 12000);
  CUcontext context = nullptr;
  get_current(&context);
  return context;
}

int sms_of(CUcontext context) {
  static const auto get_resource = QGEMM_DRIVER_FUNCTION(cuCtxGetDevResource, 12040);
  CUdevResource resource{};
  const bool known = get_resource && !get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return known && resource.sm.smCount ? resource.sm.smCount : INT_MAX;
}

// Sets the rates of the current card.
void read_rates(Device& device) {
  constexpr double kH100MemoryKilohertz = 2'619'000, kH100BusBits = 5120,
                   kH100Kilohertz = 1'980'000;
  constexpr double kH20TensorRate = 0.25;  // by its data sheet, since no attribute tells
  int index = 0, memory_kilohertz = 0, kilohertz = 0;
  cudaDeviceProp card{};
  check(cudaGetDevice(&index), "find the current device");
  check(cudaGetDeviceProperties(&card, index), "read the device's properties");
  cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, index);
  cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, index);
  if (!memory_kilohertz || !kilohertz || !card.memoryBusWidth) return;
  const char* const h20 = std::strstr(card.name, " H20");
  const bool is_h20 = h20 && !std::isdigit(h20[4]);
  device.bandwidth = memory_kilohertz / kH100MemoryKilohertz * card.memoryBusWidth / kH100BusBits;
  device.tensor_rate = kilohertz / kH100Kilohertz * (is_h20 ? kH20TensorRate : 1);
}

Device measure(CUcontext context) {
  allow_whole_smem(reinterpret_cast<const void*>(fill_an_sm));
  Device device{};
  read_rates(device);
  for (unsigned size = 1; size <= kLargestCluster; ++size) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{size, 128, kWholeSm, nullptr, &cluster, 1};
    int count = 0;
    const cudaError_t status = cudaOccupancyMaxActiveClusters(&count, fill_an_sm, &config);
    if (status == cudaErrorInvalidClusterSize && size > 1) {  // for a green context this small
      cudaGetLastError();
      break;
    }
    check(status, "count the device's clusters");
    device.clusters[size - 1] = std::min<int>(count, sms_of(context) / size);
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

void ensure_context(int device) {
  if (!driver_context()) check(cudaSetDevice(device), "bind a context to this thread");
}

const Context& current_context() {
  // A new context may have the address of one that was destroyed, but not its id.
  using Key = std::pair<CUcontext, unsigned long long>;
  static const auto get_id = QGEMM_DRIVER_FUNCTION(cuCtxGetId, 12000);
  Key key{driver_context(), 0};
  get_id(key.first, &key.second);

  thread_local const std::pair<const Key, Context>* last = nullptr;
  if (!last || last->first != key) {
    static std::mutex mutex;
    static std::map<Key, Context> known;
    const std::lock_guard lock(mutex);
    if (!known.count(key)) known[key] = {int(known.size()), measure(key.first)};
    last = &*known.find(key);
  }
  return last->second;
}

}  // namespace qgemm
