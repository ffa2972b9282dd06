// Host-side plumbing that every kernel shares.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

namespace qgemm {

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

struct Launch {
  dim3 grid, cta;
  cudaStream_t stream;
  dim3 cluster = {1, 1, 1};
  int smem_bytes = 0;
};

// Lets one kernel ask for all of an SM's shared memory, and tells the driver once a device.
class SmemLimit {
 public:
  void raise(const void* kernel, int device);

 private:
  std::atomic<uint64_t> devices_{0};
};

// The kernel may start while the one before it still runs, so it must call `wait_for_predecessor`
// before it touches global memory. It takes one argument, `params`.
void launch_dependent(const void* kernel, const Launch& launch, const void* params);

}  // namespace qgemm
