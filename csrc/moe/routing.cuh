// Sorts choices by expert. No result depends on the order of one expert's rows.
#pragma once

#include <cooperative_groups.h>

#include "moe/choices.cuh"
#include "plan/plan.h"
#include "sm90/dependent.cuh"
#include "sm90/scan.cuh"

namespace qgemm::moe {

constexpr int kRankThreads = 1024, kBatch = 8;

// Every choice's expert, in shared memory.
struct FewChoices {
  int16_t experts[kFewChoices];

  // The whole CTA calls this.
  __device__ __forceinline__ void load(const Routing& routing) {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < routing.tokens * routing.topk;
         first += kAtOnce * blockDim.x) {
      int found[kAtOnce];
      find_experts(routing, first, blockDim.x, found);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * blockDim.x < kFewChoices) experts[first + i * blockDim.x] = found[i];
      }
    }
    __syncthreads();
  }

  // A whole warp counts the choices of lower experts, and those of `expert` before `choice`.
  __device__ __forceinline__ int count_before(const Routing& routing, int expert,
                                              int choice) const {
    int count = 0;
#pragma unroll 4
    for (int other = threadIdx.x % 32; other < routing.tokens * routing.topk; other += 32) {
      count += experts[other] < expert + (other < choice);
    }
    return __reduce_add_sync(~0u, count);
  }
};

// For more than a few choices, one cluster writes `ends` and `rows`. Each CTA counts its share of
// the choices, learns from all the counts where that share starts in each expert, and places it.
__global__ void __launch_bounds__(kRankThreads)
    rank_choices(const __grid_constant__ Routing routing) {
  constexpr int kRun = kMostGroups / kRankThreads;
  __shared__ int4 counts[kRankThreads], starts[kRankThreads];
  __shared__ int totals[32];
  static_assert(kRun == 4);
  const auto cluster = cooperative_groups::this_cluster();
  counts[threadIdx.x] = {};
  __syncthreads();

  wait_for_predecessor();
  const int choices = routing.tokens * routing.topk, stride = gridDim.x * kRankThreads;
  int first = blockIdx.x * kRankThreads + threadIdx.x, experts[kBatch];
#pragma unroll 1
  for (;; first += kBatch * stride) {
    find_experts(routing, first, stride, experts);
#pragma unroll
    for (int expert : experts) {
      if (expert < routing.experts) atomicAdd(&counts->x + expert, 1);
    }
    if (first + kBatch * stride >= choices) break;
  }
  cluster.sync();

  int all[kRun] = {}, earlier[kRun] = {};
  if (threadIdx.x * kRun < routing.experts) {
#pragma unroll
    for (int rank = 0; rank < kLargestCluster; ++rank) {
      if (rank >= gridDim.x) continue;
      const int4 run = cluster.map_shared_rank(counts, rank)[threadIdx.x];
      const int each[] = {run.x, run.y, run.z, run.w};
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        all[i] += each[i], earlier[i] += rank < blockIdx.x ? each[i] : 0;
    }
  }
  auto read = cluster.barrier_arrive();
  int end = scan_cta<Join::kSum>(all[0] + all[1] + all[2] + all[3], totals);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int expert = threadIdx.x * kRun + i;
    (&starts->x)[expert] = end + earlier[i];
    end += all[i];
    if (blockIdx.x == 0 && expert < routing.experts) routing.ends[expert] = end;
  }
  __syncthreads();

#pragma unroll 1
  for (;;) {  // backwards, since the last batch is at hand
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = experts[i] < routing.experts ? atomicAdd(&starts->x + experts[i], 1) : -1;
      if (first + i * stride < choices) routing.rows[first + i * stride] = row;
    }
    if ((first -= kBatch * stride) < 0) break;
    find_experts(routing, first, stride, experts);
  }
  cluster.barrier_wait(std::move(read));  // the others may still be reading this CTA's counts
}

// Finds the rows of `token`'s choices, for the CTA's own `rows` and, if few, for `routing.rows`.
__device__ __forceinline__ void place_choices(const Routing& routing, int token, FewChoices& few,
                                              int* rows) {
  const int first = token * routing.topk;
  if (routing.tokens * routing.topk > kFewChoices) {
    for (int j = threadIdx.x; j < routing.topk; j += blockDim.x) rows[j] = routing.rows[first + j];
  } else {
    few.load(routing);
#pragma unroll 1
    for (int j = threadIdx.x / 32; j < routing.topk; j += blockDim.x / 32) {
      const int expert = few.experts[first + j];
      const int row = expert < routing.experts ? few.count_before(routing, expert, first + j) : -1;
      if (threadIdx.x % 32 == 0) routing.rows[first + j] = rows[j] = row;
    }
  }
  __syncthreads();
}

}  // namespace qgemm::moe
