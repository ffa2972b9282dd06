// The sum of a row's squares in a given order. The row lies in shared memory, so that a CTA of any
// size can stand in for the order's threads.
#pragma once

#include "quantize/fused.h"
#include "quantize/packet.cuh"

namespace qgemm::quantize {

__device__ __forceinline__ Packet<float>* shared_row() {
  extern __shared__ Packet<float> row_packets[];
  return row_packets;
}

// What one of the order's threads adds up.
template <int kWidth>
__device__ __forceinline__ float thread_sum(SumOrder order, int k, int thread) {
  struct alignas(kWidth == 1 ? 4 : 16) Run {
    float at[kWidth];
  };
  float sum = 0;
#pragma unroll 1
  for (int i = thread; i < k / kWidth; i += order.threads) {
    const Run run = reinterpret_cast<const Run*>(shared_row())[i];
    if (kWidth > 1 && order.paired) {
      float pairs = 0;
#pragma unroll
      for (int j = 1; j < kWidth; j += 2) {
        pairs += fmaf(run.at[j - 1], run.at[j - 1], __fmul_rn(run.at[j], run.at[j]));
      }
      sum += pairs;
    } else {
#pragma unroll
      for (float value : run.at) sum = fmaf(value, value, sum);
    }
  }
  return sum;
}

// Every thread of the CTA calls this, once it has written its part of the row.
__device__ __forceinline__ float sum_squares_in_order(SumOrder order, int k) {
  __shared__ float warp_sums[32];
  const int runs = order.width == 8 ? k / 8 : order.width == 4 ? k / 4 : k;
  const int warps = divide_up(min(order.threads, runs), 32);
  __syncthreads();
#pragma unroll 1
  for (int thread = threadIdx.x; thread < 32 * warps; thread += blockDim.x) {
    float sum = order.width == 8   ? thread_sum<8>(order, k, thread)
                : order.width == 4 ? thread_sum<4>(order, k, thread)
                                   : thread_sum<1>(order, k, thread);
#pragma unroll
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (thread % 32 == 0) warp_sums[thread / 32] = sum;
  }
  __syncthreads();
  float total = 0;
#pragma unroll 8
  for (int warp = 0; warp < warps; ++warp) total += warp_sums[warp];
  return total;
}

}  // namespace qgemm::quantize
