// A consumer warp's walk along K, with the sums kept in the tensor cores' accumulators.
#pragma once

#include "kernels/dense/block.cuh"
#include "kernels/dense/stages.cuh"

namespace qgemm::dense {

template <class C>
class FastMainloop {
 public:
  __device__ explicit FastMainloop(const Block<C>& block) : block_(block), stages_(block) {}

  // A step starts before the last has ended. `meanwhile(step)` runs while the tensor cores are
  // busy.
  template <class Meanwhile>
  __device__ __forceinline__ void run(typename C::Sum (&sums)[C::kSums], int patch,
                                      Meanwhile meanwhile) {
    constexpr int kBothTeams = 2 * 32 * C::kWarps;
    if (C::kTeams > 1 && patch != block_.first_patch()) {
      stages_.skip(block_.steps);
      meet<kBothTeams>(kTurnBarrier + block_.team);
    }

    int running = start_step(sums, false);
#pragma unroll 1
    for (int step = 0;; ++step) {
      meanwhile(step);
      if (step + 1 == block_.steps) break;
      const int next = start_step(sums, true);
      cute::warpgroup_wait<1>();
      stages_.release(running);
      running = next;
    }
    if (C::kTeams > 1 && block_.exists(block_.next_patch(patch))) {
      pass<kBothTeams>(kTurnBarrier + 1 - block_.team);
    }
    cute::warpgroup_wait<0>();
    stages_.release(running);
    pin_registers(sums);
  }

 private:
  __device__ __forceinline__ int start_step(typename C::Sum* sums, bool add) {
    stages_.wait_for_next();
    const int stage = stages_.take_next();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      stages_.multiply(sums + slab * C::kWidth / 2, stage, slab, add);
    }
    cute::warpgroup_commit_batch();
    return stage;
  }

  const Block<C>& block_;
  Stages<C> stages_;
};

}  // namespace qgemm::dense
