// A consumer warp's walk along K, with the sums kept in the tensor cores' accumulators.
#pragma once

#include "kernels/tiled/block.cuh"
#include "kernels/tiled/stages.cuh"

namespace qgemm::tiled {

template <class C>
class FastMainloop {
 public:
  __device__ explicit FastMainloop(const Block<C>& block) : block_(block), stages_(block) {}

  // `meanwhile(step)` runs while the tensor cores are busy.
  template <class Meanwhile>
  __device__ __forceinline__ void run(typename C::Sum (&sums)[C::kSums], int patch,
                                      Meanwhile meanwhile) {
    if constexpr (C::kSparse) {
      run_sparse(sums, meanwhile);
    } else if constexpr (C::kNarrows && C::kWidth > C::kGranule) {
      stages_.wait_for_next();
      run_narrowest<C::kWidth>(settle(block_.schedule.tokens_in(stages_.next())), sums, patch,
                               meanwhile);
    } else {
      run_columns<C::kWidth>(sums, patch, meanwhile);
    }
  }

 private:
  // wgmma's width is part of its opcode, so each has a loop of its own.
  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void run_narrowest(int tokens, typename C::Sum (&sums)[C::kSums],
                                                int patch, Meanwhile meanwhile) {
    static_assert(C::kSlabs == 1);
    if constexpr (kColumns > C::kGranule) {
      if (tokens < kColumns)
        return run_narrowest<kColumns - C::kGranule>(tokens, sums, patch, meanwhile);
    }
    // If loops of different widths share registers, even through moves, ptxas serialises every
    // wgmma. It cannot see that this exclusive or is a move.
    typename C::Sum own[kColumns / 2];
    run_columns<kColumns>(own, patch, meanwhile);
    const uint32_t zero = tokens - kColumns;
#pragma unroll
    for (int i = 0; i < C::kSums; ++i) sums[i] = i < kColumns / 2 ? flip(own[i], zero) : 0;
  }

  static __device__ uint32_t flip(uint32_t sum, uint32_t bits) { return sum ^ bits; }
  static __device__ float flip(float sum, uint32_t bits) {
    return __uint_as_float(__float_as_uint(sum) ^ bits);
  }

  // A step starts before the last has ended.
  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void run_columns(typename C::Sum (&sums)[C::kSlabs * kColumns / 2],
                                              int patch, Meanwhile meanwhile) {
    constexpr int kBothTeams = 2 * 32 * C::kWarps;
    if (C::kTeams > 1 && patch != block_.first_patch()) {
      stages_.skip(block_.steps);
      meet<kBothTeams>(kTurnBarrier + block_.team);
    }

    int running = start_step<kColumns>(sums, false);
#pragma unroll 1
    for (int step = 0;; ++step) {
      meanwhile(step);
      if (step + 1 == block_.steps) break;
      const int next = start_step<kColumns>(sums, true);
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

  template <int kColumns>
  __device__ __forceinline__ int start_step(typename C::Sum* sums, bool add) {
    stages_.wait_for_next();
    const int stage = stages_.take_next();
    cute::warpgroup_arrive();
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      stages_.template multiply<kColumns>(sums + slab * C::kWidth / 2, stage, slab, add);
    }
    cute::warpgroup_commit_batch();
    return stage;
  }

  // wgmma reads the weights' positions from registers until it ends. So the loop takes two steps at
  // a time, which gives each registers of its own.
  template <class Meanwhile>
  __device__ __forceinline__ void run_sparse(typename C::Sum (&sums)[C::kSums],
                                             Meanwhile meanwhile) {
    static_assert(C::kSlabs == 1 && C::kTeams == 1);
    int running = start_sparse_step(sums, false);
    const auto goes_past = [&](int step) {
      meanwhile(step);
      if (step + 1 == block_.steps) return false;
      const int next = start_sparse_step(sums, true);
      cute::warpgroup_wait<1>();
      stages_.release(running);
      running = next;
      return true;
    };
#pragma unroll 1
    for (int step = 0; goes_past(step) && goes_past(step + 1);) step += 2;
    cute::warpgroup_wait<0>();
    stages_.release(running);
    pin_registers(sums);
  }

  __device__ __forceinline__ int start_sparse_step(typename C::Sum* sums, bool add) {
    stages_.wait_for_next();
    const int stage = stages_.take_next();
    const auto positions = stages_.read_positions(stage);
    cute::warpgroup_arrive();
    stages_.multiply_sparse(sums, stage, positions, add);
    cute::warpgroup_commit_batch();
    return stage;
  }

  const Block<C>& block_;
  Stages<C> stages_;
};

}  // namespace qgemm::tiled
