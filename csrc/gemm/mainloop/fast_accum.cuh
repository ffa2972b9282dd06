// A consumer warp's walk along K, with the accumulators kept in the tensor cores' accumulators.
#pragma once

#include "gemm/cta.cuh"
#include "gemm/mainloop/stages.cuh"

namespace qgemm::tiled {

template <class C>
class FastMainloop {
 public:
  __device__ explicit FastMainloop(const Cta<C>& cta) : cta_(cta), stages_(cta) {}

  // `meanwhile(step)` runs while the tensor cores are busy.
  template <class Meanwhile>
  __device__ __forceinline__ void run(typename C::Accumulator (&acc)[C::kAccumulators],
                                      int cluster_tile, Meanwhile meanwhile) {
    if constexpr (C::kSparse) {
      run_sparse(acc, meanwhile);
    } else if constexpr (C::kNarrows && C::kWidth > C::kGranule) {
      stages_.wait_for_next();
      run_narrowest<C::kWidth>(warp_uniform(cta_.schedule.tokens_in(stages_.next())), acc,
                               cluster_tile, meanwhile);
    } else {
      run_columns<C::kWidth>(acc, cluster_tile, meanwhile);
    }
  }

 private:
  // wgmma's width is part of its opcode, so each has a loop of its own.
  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void run_narrowest(int tokens,
                                                typename C::Accumulator (&acc)[C::kAccumulators],
                                                int cluster_tile, Meanwhile meanwhile) {
    static_assert(C::kMmaTiles == 1);
    if constexpr (kColumns > C::kGranule) {
      if (tokens < kColumns)
        return run_narrowest<kColumns - C::kGranule>(tokens, acc, cluster_tile, meanwhile);
    }
    // If loops of different widths share registers, even through moves, ptxas serialises every
    // wgmma. It cannot see that this exclusive or is a move.
    typename C::Accumulator own[kColumns / 2];
    run_columns<kColumns>(own, cluster_tile, meanwhile);
    const uint32_t zero = tokens - kColumns;
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) acc[i] = i < kColumns / 2 ? flip(own[i], zero) : 0;
  }

  static __device__ uint32_t flip(uint32_t sum, uint32_t bits) { return sum ^ bits; }
  static __device__ float flip(float sum, uint32_t bits) {
    return __uint_as_float(__float_as_uint(sum) ^ bits);
  }

  // A step starts before the last has ended.
  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void run_columns(
      typename C::Accumulator (&acc)[C::kMmaTiles * kColumns / 2], int cluster_tile,
      Meanwhile meanwhile) {
    constexpr int kBothConsumers = 2 * 32 * C::kWarps;
    if (C::kConsumers > 1 && cluster_tile != cta_.first_tile()) {
      stages_.skip(cta_.steps);
      named_barrier_sync<kBothConsumers>(kTurnBarrier + cta_.consumer);
    }

    int running = start_step<kColumns>(acc, false);
#pragma unroll 1
    for (int step = 0;; ++step) {
      meanwhile(step);
      if (step + 1 == cta_.steps) break;
      const int next = start_step<kColumns>(acc, true);
      cute::warpgroup_wait<1>();
      stages_.release(running);
      running = next;
    }
    if (C::kConsumers > 1 && cta_.exists(cta_.next_tile(cluster_tile))) {
      named_barrier_arrive<kBothConsumers>(kTurnBarrier + 1 - cta_.consumer);
    }
    cute::warpgroup_wait<0>();
    stages_.release(running);
    pin_registers(acc);
  }

  template <int kColumns>
  __device__ __forceinline__ int start_step(typename C::Accumulator* acc, bool add) {
    stages_.wait_for_next();
    const int stage = stages_.take_next();
    cute::warpgroup_arrive();
#pragma unroll
    for (int mma_tile = 0; mma_tile < C::kMmaTiles; ++mma_tile) {
      stages_.template multiply<kColumns>(acc + mma_tile * C::kWidth / 2, stage, mma_tile, add);
    }
    cute::warpgroup_commit_batch();
    return stage;
  }

  // wgmma reads the weights' positions from registers until it ends. So the loop takes two steps at
  // a time, which gives each registers of its own.
  template <class Meanwhile>
  __device__ __forceinline__ void run_sparse(typename C::Accumulator (&acc)[C::kAccumulators],
                                             Meanwhile meanwhile) {
    static_assert(C::kMmaTiles == 1 && C::kConsumers == 1);
    int running = start_sparse_step(acc, false);
    const auto goes_past = [&](int step) {
      meanwhile(step);
      if (step + 1 == cta_.steps) return false;
      const int next = start_sparse_step(acc, true);
      cute::warpgroup_wait<1>();
      stages_.release(running);
      running = next;
      return true;
    };
#pragma unroll 1
    for (int step = 0; goes_past(step) && goes_past(step + 1);) step += 2;
    cute::warpgroup_wait<0>();
    stages_.release(running);
    pin_registers(acc);
  }

  __device__ __forceinline__ int start_sparse_step(typename C::Accumulator* acc, bool add) {
    stages_.wait_for_next();
    const int stage = stages_.take_next();
    const auto positions = stages_.read_positions(stage);
    cute::warpgroup_arrive();
    stages_.multiply_sparse(acc, stage, positions, add);
    cute::warpgroup_commit_batch();
    return stage;
  }

  const Cta<C>& cta_;
  Stages<C> stages_;
};

}  // namespace qgemm::tiled
