// A warp turns one token's logits into its choices. Lane l holds experts l, l + 32 and so on.
#pragma once

#include <cfloat>
#include <climits>

#include "formats/floats.cuh"
#include "router/router.h"
#include "sm90/scan.cuh"

namespace qgemm::router {

constexpr int kOut = INT_MIN;  // the key of an expert that cannot be chosen

__device__ __forceinline__ int flipped(int bits) { return bits ^ (bits >> 31 & INT_MAX); }

// Keys sort as their floats do. Adding 0 makes both zeros equal, and every NaN the highest.
__device__ __forceinline__ int key_of(float value) {
  return flipped(__float_as_int(__fadd_rn(value, 0.0f)));
}

__device__ __forceinline__ float value_of(int key) { return __int_as_float(flipped(key)); }

template <int kEach>
class Chooser {
 public:
  struct Scratch {
    int keys[32 * kEach];
    float scores[32 * kEach];
  };

  // Starts the loads of the biases.
  __device__ __forceinline__ explicit Chooser(const Router& router) : router_(router) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto read = [&](const ExpertBias& bias) {
        const auto& [data, stride, _] = bias.values;
        return data && has(i) ? read_float(data, expert(i) * stride, bias.type) : 0.0f;
      };
      logit_bias_[i] = read(router.logit_bias), score_bias_[i] = read(router.score_bias);
      group_[i] = router.groups > 1 ? expert(i) / (router.experts / router.groups) : 0;
    }
  }

  // `logit(expert)` is asked only of those that exist.
  template <class Logit>
  __device__ __forceinline__ void run(int token, Scratch& scratch, Logit logit) const {
    float logits[kEach], scores[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      logits[i] = has(i) ? logit(expert(i)) + logit_bias_[i] : -INFINITY;
    }
    score(logits, scores);
    int keys[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float key = router_.score_bias.values.data ? scores[i] + score_bias_[i] : logits[i];
      scratch.keys[expert(i)] = keys[i] = has(i) ? key_of(key) : kOut;
      scratch.scores[expert(i)] = scores[i];
    }
    __syncwarp();
    if (router_.topk_groups < router_.groups) {
      const unsigned chosen = best_groups(scratch.keys);
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = has(i) && chosen >> group_[i] & 1 ? keys[i] : kOut;
    }

    const int id = best_experts(keys);
    const bool writes = lane_ < router_.topk;
    float weight = writes ? scratch.scores[id] : 0.0f;
    if (router_.renormalize) {
      const float total = sum_over_warp(weight);
      weight /= total < FLT_MIN ? FLT_MIN : total;
    }
    const int64_t at = int64_t(token) * router_.topk + lane_;
    if (writes) router_.weights[at] = weight * router_.scale, router_.ids[at] = id;
  }

 private:
  __device__ __forceinline__ int expert(int i) const { return lane_ + 32 * i; }
  __device__ __forceinline__ bool has(int i) const { return expert(i) < router_.experts; }

  __device__ __forceinline__ void score(const float (&logits)[kEach],
                                        float (&scores)[kEach]) const {
    if (!router_.softmax) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) scores[i] = __fdividef(1.0f, 1.0f + expf(-logits[i]));
      return;
    }
    int top = kOut;
#pragma unroll
    for (float logit : logits) top = max(top, key_of(logit));
    const float largest = value_of(__reduce_max_sync(~0u, top));
    float total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) total += scores[i] = expf(logits[i] - largest);
    const float factor = __frcp_rn(sum_over_warp(total));
#pragma unroll
    for (float& each : scores) each *= factor;
  }

  // A bit for each. Lanes start at different places in their groups, and so in different banks.
  __device__ __forceinline__ unsigned best_groups(const int* keys) const {
    const int size = router_.experts / router_.groups, group = min(lane_, router_.groups - 1);
    int first = kOut, second = kOut;
#pragma unroll 8
    for (int i = 0, place = group % size; i < size; ++i, place = place + 1 < size ? place + 1 : 0) {
      const int key = keys[group * size + place];
      second = max(second, min(first, key)), first = max(first, key);
    }
    if (router_.score_bias.values.data && size > 1) {
      first = key_of(value_of(first) + value_of(second));
    }
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < router_.groups; ++other) {
      const int key = __shfl_sync(~0u, first, other);
      rank += key > first || (key == first && other < group);
    }
    return __ballot_sync(~0u, rank < router_.topk_groups);
  }

  // Lane j gets the j-th best.
  __device__ __forceinline__ int best_experts(int (&keys)[kEach]) const {
    int id = 0;
#pragma unroll 1
    for (int rank = 0; rank < router_.topk; ++rank) {
      int best = keys[0], own = expert(0);
#pragma unroll
      for (int i = 1; i < kEach; ++i) {
        if (keys[i] > best) best = keys[i], own = expert(i);
      }
      const bool has_best = best == __reduce_max_sync(~0u, best);
      const int found = __reduce_min_sync(~0u, has_best ? own : INT_MAX);
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = expert(i) == found ? kOut : keys[i];
      if (lane_ == rank) id = found;
    }
    return id;
  }

  const Router& router_;
  const int lane_ = threadIdx.x % 32;
  float logit_bias_[kEach], score_bias_[kEach];
  int group_[kEach];
};

}  // namespace qgemm::router
