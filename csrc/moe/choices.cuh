// Reads the router's choices, whatever they hold.
#pragma once

#include "moe/passes.h"

namespace qgemm::moe {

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

}  // namespace qgemm::moe
