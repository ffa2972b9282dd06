// Host-side plumbing that every kernel shares.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace qgemm {

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

// A function of the driver's as CUDA `version` has it, or null. It is found at run time, so that
// the library loads on a machine with no driver.
void* driver_function(const char* name, int version);
#define QGEMM_DRIVER_FUNCTION(name, version) \
  reinterpret_cast<decltype(&name)>(driver_function(#name, version))

struct Launch {
  dim3 grid, cta;
  cudaStream_t stream;
  dim3 cluster = {1, 1, 1};
  int smem_bytes = 0;
};

// Lets a kernel ask for all of an SM's shared memory, in the current context.
void allow_whole_smem(const void* kernel);

// Does that once in each context, for one kernel.
class SmemLimit {
 public:
  void raise(const void* kernel);

 private:
  std::atomic<uint64_t> contexts_{0};
};

// A line for each kernel that this thread has launched, while `explain` asks for them.
extern thread_local std::string* launch_trace;

template <class Describe>
void trace(Describe describe) {
  if (launch_trace) (*launch_trace += describe()) += '\n';
}

// The kernel may start while the one before it still runs, so it must call `wait_for_predecessor`
// before it touches global memory. It takes one argument, `params`.
void launch_dependent(const void* kernel, const Launch& launch, const void* params);

}  // namespace qgemm
