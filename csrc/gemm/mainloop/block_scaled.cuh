// The mainloop that promotes each step's partial sum: it scales it, and adds it in float32.
//
// While one warpgroup adds, another multiplies. Beside a running wgmma an instruction takes two or
// three cycles and a branch twenty, so the tensor cores stay busy only if nothing but the additions
// stands between two wgmmas. Hence steps are unrolled, scales are fetched before their wgmma, and
// the wait for a stage lies among the additions of the step before. The wait for a batch of scales
// lies beside the last wgmma of the batch before.
#pragma once

#include "gemm/mainloop/block_scale_loader.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"

namespace qgemm {

// A step's scale for a thread's first token, and for the tile's first run of channels.
struct StepScales {
  const float *tokens, *runs;
};

// Token scale times weight scale, for one part of an MMA tile and one step. A swapped MMA tile has
// one run of channels and a token for each column. An unswapped one has two tokens a thread, and
// may have several runs.
template <class C>
class StepFactors {
  static constexpr int kParts = C::kTile.parts(), kSums = C::kWidth / kParts / 2;
  static constexpr int kTokens = C::kSwapped ? C::kWidth / 4 : 2,
                       kRuns = C::kSwapped ? 1 : divide_up(Batch<C>::kRuns, kParts);

 public:
  __device__ __forceinline__ StepFactors(StepScales scales, int row, int mma_tile, int part)
      : first_sum_(part * kSums), first_run_(part * (Batch<C>::kRuns - kRuns)) {
    const float* tokens =
        static_cast<const float*>(__builtin_assume_aligned(scales.tokens, C::kSwapped ? 8 : 4));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      tokens_[i] = tokens[Batch<C>::token_at(
          0, C::kSwapped ? i / 2 * 8 + i % 2 : mma_tile * kMmaRows + 8 * i)];
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = scales.runs[C::kSwapped && Batch<C>::kRuns > 1 ? row / Batch<C>::kRunLength
                                                                : first_run_ + i];
    }
  }

  __device__ __forceinline__ void combine() {
#pragma unroll
    for (int i = 0; i < kTokens * kRuns; ++i)
      factors_[i] = tokens_[i % kTokens] * runs_[i / kTokens];
    pin_registers(factors_);
  }

  __device__ __forceinline__ void add(const float* partial, float* acc) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int run = (first_sum_ + i) / (Batch<C>::kRunLength / 2) - first_run_;
      const int factor = C::kSwapped ? i / 4 * 2 + i % 2 : run * 2 + i / 2 % 2;
      acc[i] = fmaf(partial[i], factors_[factor], acc[i]);
    }
  }

 private:
  int first_sum_, first_run_;
  float tokens_[kTokens], runs_[kRuns], factors_[kTokens * kRuns];
};

template <class C>
class BlockScaledConsumer {
  static constexpr int kParts = C::kTile.parts(), kColumns = C::kWidth / kParts;
  static constexpr int kSums = kColumns / 2, kPartials = C::kTile.partials();
  static constexpr int kStepJobs = C::kMmaTiles * kParts;
  static constexpr int kUnrolled = 8;
  static_assert(!C::kTile.takes_turns() || C::kWarps <= kUnrolled);

 public:
  __device__ explicit BlockScaledConsumer(const Cta<C>& cta)
      : cta_(cta),
        stages_(cta),
        tiles_(cta),
        first_token_(warp_uniform(cta.first_accumulator().token, cta.lane)) {
    stages_.wait_for_next();
    cta.header().mainloop.scales_full[0].wait(0);
  }

  template <class Meanwhile>
  __device__ __forceinline__ void run(float (&acc)[C::kAccumulators], int, Meanwhile meanwhile) {
    if constexpr (C::kSkips) {
      const int tokens = warp_uniform(cta_.scheduler.tokens_in(stages_.next()));
      if (tokens <= cta_.warpgroup() * C::kMmaTiles * kMmaRows) return skip_tile(acc);
    }
    // Two copies of the loop, since it has no time for a branch around the fence.
    C::Mainloop::gathers(cta_) ? run_tile<true>(acc, meanwhile) : run_tile<false>(acc, meanwhile);
  }

 private:
  static __device__ __forceinline__ void clear(float (&acc)[C::kAccumulators]) {
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
    pin_registers(acc);  // or they would be cleared again on the way into each loop
  }

  __device__ __forceinline__ void skip_tile(float (&acc)[C::kAccumulators]) {
#pragma unroll 1
    for (int done = 1; done <= cta_.steps; ++done) {
      stages_.release(stages_.take_next());
      if (done % Batch<C>::kSteps == 0 || done == cta_.steps) next_batch();
      stages_.wait_for_next();
    }
    clear(acc);
  }

  template <bool kGathered, class Meanwhile>
  __device__ __forceinline__ void run_tile(float (&acc)[C::kAccumulators], Meanwhile meanwhile) {
    static_assert(Batch<C>::kSteps % kUnrolled == 0);
    const auto scales_of = [&](unsigned step) {
      const float* const batch = cta_.header().mainloop.scales[batch_.stage];
      step %= Batch<C>::kSteps;
      return StepScales{batch + Batch<C>::token_at(step, first_token_),
                        batch + Batch<C>::run_at(step, 0)};
    };
    clear(acc);
    const unsigned steps = cta_.steps;
    unsigned done = 0;
#pragma unroll 1
    for (; done + kUnrolled <= steps; done += kUnrolled) {
      run_steps<kUnrolled, kGathered>(
          acc, scales_of(Batch<C>::kSteps == kUnrolled ? 0 : done), meanwhile, [&] {
            if (Batch<C>::kSteps == kUnrolled || (done + kUnrolled) % Batch<C>::kSteps == 0)
              next_batch();
          });
    }
#pragma unroll 1
    for (; done + 2 <= steps; done += 2)
      run_steps<2, kGathered>(acc, scales_of(done), meanwhile, [] {});
    if (done < steps) run_steps<1, kGathered>(acc, scales_of(done), meanwhile, [] {});
    if (steps % Batch<C>::kSteps) next_batch();
  }

  __device__ __forceinline__ void next_batch() {
    auto& storage = cta_.header().mainloop;
    __syncwarp();
    if (cta_.lane == 0) storage.scales_empty[batch_.stage].arrive();
    batch_.advance(2);
    storage.scales_full[batch_.stage].wait(batch_.parity);
  }

  // A job is one part of an MMA tile, for one step. The first stage is full on entry, and the next
  // one on return. `at_last` runs beside the last wgmma, once every scale has been read.
  template <int kSteps, bool kGathered, class Meanwhile, class AtLast>
  __device__ __forceinline__ void run_steps(float (&acc)[C::kAccumulators], StepScales scales,
                                            Meanwhile meanwhile, AtLast at_last) {
    constexpr int kJobs = kSteps * kStepJobs;
    float partials[kPartials][kSums];
    int stages[kSteps];
    const auto start = [&](int job) {
      const int step = job / kStepJobs, turn = job % kStepJobs, column = turn % kParts * kColumns;
      float* const partial = partials[job % kPartials];
      if (turn == 0) stages[step] = stages_.take_next();
      if (kGathered && turn == 0) fence_async_proxy();
      cute::warpgroup_arrive();
      tiles_.template multiply<kColumns>(partial, stages[step], turn / kParts, false, column);
      cute::warpgroup_commit_batch();
    };

#pragma unroll
    for (int job = 0; job < kJobs; ++job) {
      const int step = job / kStepJobs, turn = job % kStepJobs, mma_tile = turn / kParts;
      const bool ends_step = turn == kStepJobs - 1, runs_ahead = kPartials == 2 && job + 1 < kJobs;
      StepFactors<C> factors({scales.tokens + Batch<C>::token_at(step, 0),
                              scales.runs + (Batch<C>::run_at(step, 0) - Batch<C>::run_at(0, 0))},
                             cta_.strip_row(mma_tile), mma_tile, turn % kParts);
      if (kPartials == 1 || job == 0) start(job);
      if (runs_ahead) {
        if (job == 0 && ends_step) stages_.wait_for_next();
        start(job + 1);
      }
      factors.combine();
      if (kSteps == kUnrolled && turn == 0) meanwhile(step, 0);
      if (job + 1 == kJobs) at_last();
      runs_ahead ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
      pin_registers(partials[job % kPartials]);
      if (ends_step) stages_.release(stages[step]);
      factors.add(partials[job % kPartials], acc + turn * kSums);
      pin_registers(acc);
      // The next job to start, if it needs a new stage and this is the last chance to wait.
      const int started = job + 1 + runs_ahead;
      if (started % kStepJobs == 0 && (started < kJobs || !runs_ahead)) stages_.wait_for_next();
    }
  }

  const Cta<C>& cta_;
  StageConsumer<C> stages_;
  TileHandles<C> tiles_;
  Cursor batch_{0, 0};
  int first_token_;
};

template <class TileShape, class Loader>
struct BlockScaled : Loader {
  using Shape = TileShape;
  template <class C>
  using Consumer = BlockScaledConsumer<C>;
  static constexpr bool kHasIdleTime = false;

  struct Storage {
    float scales[2][Batch<Shape>::kSize];
    Barrier scales_full[2], scales_empty[2];

    __device__ void init() {
      init_each(scales_full, 32);
      init_each(scales_empty, Shape::kWarps);
    }
  };

  template <class C>
  static __device__ __forceinline__ void assist(const Cta<C>& cta) {
    cta.warp == kScaleWarp ? load_block_scales(cta) : Loader::assist(cta);
  }
};

}  // namespace qgemm
