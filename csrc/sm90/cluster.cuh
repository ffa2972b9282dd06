// For small kernels whose CTAs send each other single words.
#pragma once

#include "sm90/pipeline.cuh"

namespace qgemm {

// Every thread calls both, in whole warps. After the second, it may use the barriers that any CTA
// of the cluster made before the first.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_in_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes `value` into CTA `rank`, and counts its bytes on that CTA's copy of `barrier`.
__device__ __forceinline__ void send(int rank, float* to, float value, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          in_cta(rank, to)),
      "r"(__float_as_uint(value)), "r"(in_cta(rank, &barrier))
      : "memory");
}

}  // namespace qgemm
