// Sorts choices by expert. No result depends on the order of one expert's rows.
#pragma once

#include "kernels/common/dependent.cuh"
#include "kernels/common/scan.cuh"
#include "kernels/moe/passes.h"
#include "plan/plan.h"

namespace qgemm::moe {

// Up to here, a warp finds a choice's row by reading them all, which saves a launch.
constexpr int kFewChoices = 1024;
constexpr int kRankThreads = 1024, kBatch = 8;

// indices[i] if that lies in [0, limit), and else limit. A branch on the type would make each load
// wait for the one before.
__device__ __forceinline__ int bounded(const Indices& indices, int i, int limit) {
  const auto* words =
      static_cast<const uint32_t*>(indices.data) + (i * indices.stride << indices.wide);
  const uint32_t low = words[0], high = words[indices.wide];
  return indices.wide && high ? limit : min(low, uint32_t(limit));
}

// The experts of kCount choices, `stride` apart. `routing.experts` stands for none, and sorts last.
template <int kCount>
__device__ __forceinline__ void find_experts(const Routing& routing, int first, int stride,
                                             int (&experts)[kCount]) {
  const int choices = routing.tokens * routing.topk;
  const int limit = routing.map.data ? routing.map_size : routing.experts;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int choice = first + i * stride;
    const int id = bounded(routing.ids, min(choice, choices - 1), limit);
    experts[i] = choice < choices ? id : limit;
  }
  if (!routing.map.data) return;
#pragma unroll
  for (int& expert : experts) {
    const int local = bounded(routing.map, min(expert, limit - 1), routing.experts);
    expert = expert < limit ? local : routing.experts;
  }
}

// A whole warp counts the choices of lower experts, and those of `expert` before `choice`.
__device__ __forceinline__ int count_before(const Routing& routing, int expert, int choice) {
  int count = 0;
#pragma unroll 1
  for (int done = 0; done < routing.tokens * routing.topk; done += 32 * kBatch) {
    const int first = done + threadIdx.x % 32;
    int others[kBatch];
    find_experts(routing, first, 32, others);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) count += others[i] < expert + (first + 32 * i < choice);
  }
  return __reduce_add_sync(~0u, count);
}

// For more than a few choices: writes `ends`, and into `rows` each choice's place in its expert.
__global__ void __launch_bounds__(kRankThreads)
    rank_choices(const __grid_constant__ Routing routing) {
  constexpr int kRun = kMostGroups / kRankThreads;
  __shared__ int counts[kMostGroups], totals[32];
  for (int i = threadIdx.x; i < kMostGroups; i += kRankThreads) counts[i] = 0;
  __syncthreads();

  wait_for_predecessor();
#pragma unroll 1
  for (int first = threadIdx.x; first < routing.tokens * routing.topk;
       first += kBatch * kRankThreads) {
    int experts[kBatch];
    find_experts(routing, first, kRankThreads, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (experts[i] == routing.experts) continue;
      routing.rows[first + i * kRankThreads] = atomicAdd(&counts[experts[i]], 1);
    }
  }
  __syncthreads();

  const int first = threadIdx.x * kRun;
  int sum = 0;
  for (int i = first; i < first + kRun; ++i) sum += counts[i];
  int end = scan_block<Join::kSum>(sum, totals);
  for (int i = first; i < min(first + kRun, routing.experts); ++i)
    routing.ends[i] = end += counts[i];
}

// Finds the rows of `token`'s choices, for `routing.rows` and for the block's own `rows`.
__device__ __forceinline__ void place_choices(const Routing& routing, int token, int* rows) {
  const bool few = routing.tokens * routing.topk <= kFewChoices;
  const int shift = few ? 5 : 0;  // a warp for each choice, or a thread
#pragma unroll 1
  for (int j = threadIdx.x >> shift; j < routing.topk; j += blockDim.x >> shift) {
    const int choice = token * routing.topk + j;
    int experts[1], row = -1;
    find_experts(routing, choice, 0, experts);
    if (const int expert = experts[0]; expert < routing.experts) {
      row = few ? count_before(routing, expert, choice)
                : routing.rows[choice] + (expert ? routing.ends[expert - 1] : 0);
    }
    if (!few || threadIdx.x % 32 == 0) routing.rows[choice] = rows[j] = row;
  }
  __syncthreads();
}

}  // namespace qgemm::moe
