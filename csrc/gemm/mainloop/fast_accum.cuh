// The mainloop that keeps its sums in the tensor cores' accumulators, and promotes FP8's only
// after each run of steps.
#pragma once

#include "gemm/mainloop/high_part.cuh"
#include "gemm/mainloop/narrowest.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"

namespace qgemm {

// A consumer's walk along K. `multiply(stage, add)` issues a step's wgmmas, and a step starts
// before the last has ended. `meanwhile(step, steps left)` runs while the tensor cores are busy.
//
// Two warpgroups that share a tile would reach its epilogue together, and leave the tensor cores
// idle. So the second holds its last `lead` steps back until the first has started all of its own.
template <class C, class Accumulator, int kCount, class Meanwhile, class Multiply>
__device__ __forceinline__ void accumulate(const Cta<C>& cta, StageConsumer<C>& stages,
                                           Accumulator (&acc)[kCount], int cluster_tile,
                                           Meanwhile meanwhile, Multiply multiply) {
  constexpr int kBothConsumers = 2 * 32 * C::kWarps;
  if (C::kConsumers > 1 && cluster_tile != cta.first_tile()) {
    stages.skip(cta.steps);
    named_barrier_sync<kBothConsumers>(kTurnBarrier + cta.consumer);
  }
  const int lead = C::kLeads ? cta.params.lead : 0;
  const auto start_step = [&](bool add) {
    stages.wait_for_next();
    const int stage = stages.take_next();
    multiply(stage, add);
    cute::warpgroup_commit_batch();
    return stage;
  };

  // Leaves the tensor cores idle, unless the other ping-pong consumer takes over at the `last`.
  const auto run = [&](int steps, bool add, bool last, auto beside) {
    int running = start_step(add);
    const bool hands_over = last && lead > 0;
    const int held_after = hands_over && cta.warpgroup() == 1 ? max(steps - 1 - lead, 0) : -1;
    const auto goes_past = [&](int step) {
      beside(step, steps - 1 - step);
      if (C::kLeads && step == held_after) named_barrier_sync<32 * C::kWarps>(kTurnBarrier);
      if (step + 1 == steps) return false;
      const int next = start_step(true);
      cute::warpgroup_wait<1>();
      stages.release(running);
      running = next;
      return true;
    };
    // A sparse wgmma reads its positions from registers until it ends. So that loop takes two steps
    // at a time, which gives each registers of its own.
#pragma unroll 1
    for (int step = 0; goes_past(step) && (!C::kSparse || goes_past(step + 1));) {
      step += 1 + C::kSparse;
    }
    if (C::kConsumers > 1 && last && cta.exists(cta.next_tile(cluster_tile))) {
      named_barrier_arrive<kBothConsumers>(kTurnBarrier + 1 - cta.consumer);
    }
    if (hands_over && cta.warpgroup() == 0) named_barrier_arrive<32 * C::kWarps>(kTurnBarrier);
    cute::warpgroup_wait<0>();
    stages.release(running);
    pin_registers(acc);
  };

  in_promoted_runs(cta, acc, meanwhile, run);
}

template <class TileShape, class Loader>
struct FastAccum : Loader {
  using Shape = TileShape;
  static constexpr bool kHasIdleTime = Shape::kConsumers == 1;

  struct Storage {
    __device__ void init() {}
  };

  template <class C>
  class Consumer {
    using Accumulator = typename C::Accumulator;

   public:
    __device__ explicit Consumer(const Cta<C>& cta) : cta_(cta), stages_(cta), tiles_(cta) {}

    template <class Meanwhile>
    __device__ __forceinline__ void run(Accumulator (&acc)[C::kAccumulators], int cluster_tile,
                                        Meanwhile meanwhile) {
      with_narrowest(cta_, stages_, acc, [&](auto& own) {
        constexpr int kColumns = 2 * sizeof(own) / sizeof(Accumulator) / C::kMmaTiles;
        accumulate(cta_, stages_, own, cluster_tile, meanwhile, [&](int stage, bool add) {
          if (Loader::gathers(cta_)) fence_async_proxy();
          cute::warpgroup_arrive();
#pragma unroll
          for (int mma_tile = 0; mma_tile < C::kMmaTiles; ++mma_tile) {
            tiles_.template multiply<kColumns>(own + mma_tile * C::kWidth / 2, stage, mma_tile,
                                               add);
          }
        });
      });
    }

   private:
    const Cta<C>& cta_;
    StageConsumer<C> stages_;
    TileHandles<C> tiles_;
  };
};

}  // namespace qgemm
