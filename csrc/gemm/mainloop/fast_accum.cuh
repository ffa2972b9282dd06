// The mainloop that keeps its sums in the tensor cores' accumulators, and promotes FP8's only
// after each run of steps.
#pragma once

#include "gemm/mainloop/high_part.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"

namespace qgemm {

// A consumer's walk along K. `multiply(stage, add)` issues a step's wgmmas, and a step starts
// before the last has ended. `meanwhile(step, steps left)` runs while the tensor cores are busy.
template <class C, class Accumulator, int kCount, class Meanwhile, class Multiply>
__device__ __forceinline__ void accumulate(const Cta<C>& cta, StageConsumer<C>& stages,
                                           Accumulator (&acc)[kCount], int cluster_tile,
                                           Meanwhile meanwhile, Multiply multiply) {
  constexpr int kBothConsumers = 2 * 32 * C::kWarps;
  if (C::kConsumers > 1 && cluster_tile != cta.first_tile()) {
    stages.skip(cta.steps);
    named_barrier_sync<kBothConsumers>(kTurnBarrier + cta.consumer);
  }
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
    const auto goes_past = [&](int step) {
      beside(step, steps - 1 - step);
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
    cute::warpgroup_wait<0>();
    stages.release(running);
    pin_registers(acc);
  };

  if constexpr (!C::kHasHighPart) {
    run(cta.steps, false, true, meanwhile);
  } else {
    // Each warpgroup's first run is shorter than the one's before, so that the others multiply
    // while it promotes. The tile before has left by then, and the high part takes its registers.
    const auto [interval, stagger] = cta.params.promotion;
    const int first = cta.steps <= interval ? cta.steps : interval - stagger * cta.warpgroup();
    int left = cta.steps - first;
    run(first, false, left == 0, meanwhile);
    if (left == 0) return;
    using HighPart = std::conditional_t<C::kPacksHighPart,
                                        PackedHighPart<kCount, C::kOperands != Operands::kE4M3>,
                                        FloatHighPart<kCount>>;
    HighPart high(acc);
#pragma unroll 1
    for (;; high.absorb(acc)) {
      const int steps = min(left, interval);
      left -= steps;
      pin_registers(acc);
      run(steps, high.kLeavesRemainder, left == 0, [](int, int) {});
      if (left == 0) break;
    }
    high.add_to(acc);
  }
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
      if constexpr (C::kNarrows && C::kWidth > C::kGranule) {
        stages_.wait_for_next();
        const int tokens = warp_uniform(cta_.scheduler.tokens_in(stages_.next()));
        run_narrowest<C::kWidth>(tokens, acc, cluster_tile, meanwhile);
      } else {
        run_columns<C::kWidth>(acc, cluster_tile, meanwhile);
      }
    }

   private:
    // wgmma's width is part of its opcode, so each has a loop of its own.
    template <int kColumns, class Meanwhile>
    __device__ __forceinline__ void run_narrowest(int tokens, Accumulator (&acc)[C::kAccumulators],
                                                  int cluster_tile, Meanwhile meanwhile) {
      static_assert(C::kMmaTiles == 1);
      if constexpr (kColumns > C::kGranule) {
        if (tokens < kColumns)
          return run_narrowest<kColumns - C::kGranule>(tokens, acc, cluster_tile, meanwhile);
      }
      // If loops of different widths share registers, even through moves, ptxas serialises every
      // wgmma. It cannot see that this exclusive or is a move.
      Accumulator own[kColumns / 2];
      run_columns<kColumns>(own, cluster_tile, meanwhile);
      const uint32_t zero = tokens - kColumns;
#pragma unroll
      for (int i = 0; i < C::kAccumulators; ++i) acc[i] = i < kColumns / 2 ? flip(own[i], zero) : 0;
    }

    static __device__ uint32_t flip(uint32_t sum, uint32_t bits) { return sum ^ bits; }
    static __device__ float flip(float sum, uint32_t bits) {
      return __uint_as_float(__float_as_uint(sum) ^ bits);
    }

    template <int kColumns, class Meanwhile>
    __device__ __forceinline__ void run_columns(Accumulator (&acc)[C::kMmaTiles * kColumns / 2],
                                                int cluster_tile, Meanwhile meanwhile) {
      accumulate(cta_, stages_, acc, cluster_tile, meanwhile, [&](int stage, bool add) {
        if (Loader::gathers(cta_)) fence_async_proxy();
        cute::warpgroup_arrive();
#pragma unroll
        for (int mma_tile = 0; mma_tile < C::kMmaTiles; ++mma_tile) {
          tiles_.template multiply<kColumns>(acc + mma_tile * C::kWidth / 2, stage, mma_tile, add);
        }
      });
    }

    const Cta<C>& cta_;
    StageConsumer<C> stages_;
    TileHandles<C> tiles_;
  };
};

}  // namespace qgemm
