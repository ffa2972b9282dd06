// Scans of one int a thread, none of them negative, across a whole CTA.
#pragma once

namespace qgemm {

enum class Join { kSum, kMax };

// The values of all threads before this one, joined. `totals` is shared memory for an int a warp,
// which no other scan uses. Every thread of the CTA calls this.
template <Join kJoin>
__device__ __forceinline__ int scan_cta(int value, int* totals) {
  const auto join = [](int a, int b) { return kJoin == Join::kSum ? a + b : max(a, b); };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_up_sync(~0u, value, step);
    if (lane >= step) value = join(value, other);
  }
  if (lane == 31) totals[warp] = value;
  const int earlier_lanes = __shfl_up_sync(~0u, value, 1);
  __syncthreads();
  const int total = lane < warp ? totals[lane] : 0;
  const int earlier_warps =
      kJoin == Join::kSum ? __reduce_add_sync(~0u, total) : __reduce_max_sync(~0u, total);
  return join(earlier_warps, lane > 0 ? earlier_lanes : 0);
}

// Every lane gets the same bits.
__device__ __forceinline__ float sum_over_warp(float sum) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

}  // namespace qgemm
