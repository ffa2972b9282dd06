// Where each group of tokens starts, in a CTA's shared memory.
#pragma once

#include "sm90/scan.cuh"
#include "wgrad/token_groups.h"

namespace qgemm {

class GroupStarts {
 public:
  // Every thread of the CTA calls this, and then passes a barrier.
  template <int kThreads>
  __device__ __forceinline__ void fill(const TokenGroups& groups, void* table) {
    int* const totals = static_cast<int*>(table);
    starts_ = totals + 32;
    const int each = divide_up(groups.count, kThreads);
    const int first = threadIdx.x * each, last = min(first + each, groups.count);
    int top = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      const int64_t end = groups.ends.data ? groups.ends[group] : groups.tokens;
      starts_[group + 1] = top = max(int64_t(top), min(end, int64_t(groups.tokens)));
    }
    top = scan_cta<Join::kMax>(top, totals);
#pragma unroll 1
    for (int group = first; group < last; ++group)
      starts_[group + 1] = max(starts_[group + 1], top);
    if (threadIdx.x == 0) starts_[0] = 0;
  }

  __device__ int start(int group) const { return starts_[group]; }
  __device__ int end(int group) const { return starts_[group + 1]; }
  __device__ int first_block(int group) const { return unsigned(start(group)) / kStep + group; }
  __device__ int blocks(int group) const {
    return (unsigned(end(group) - start(group)) + kStep - 1) / kStep;
  }

  // The last of `count` groups that starts at or before `block`.
  __device__ __forceinline__ int group_of(int block, int count) const {
    int group = 0;
#pragma unroll 1
    for (int span = 1 << 31 - __clz(count); span > 0; span /= 2) {
      if (group + span < count && first_block(group + span) <= block) group += span;
    }
    return group;
  }

 private:
  int* starts_;
};

}  // namespace qgemm
