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

// Token scale times weight scale, for one MMA tile and one step. A swapped MMA tile has one run of
// channels and a token for each column. An unswapped one has two tokens a thread, and may have
// several runs.
template <class C>
class StepFactors {
  static constexpr int kTokens = C::kSwapped ? C::kWidth / 4 : 2,
                       kRuns = C::kSwapped ? 1 : Batch<C>::kRuns;

 public:
  __device__ __forceinline__ StepFactors(StepScales scales, int row, int mma_tile) {
    const float* tokens =
        static_cast<const float*>(__builtin_assume_aligned(scales.tokens, C::kSwapped ? 8 : 4));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      tokens_[i] = tokens[Batch<C>::token_at(
          0, C::kSwapped ? i / 2 * 8 + i % 2 : mma_tile * kMmaRows + 8 * i)];
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = scales.runs[C::kSwapped && Batch<C>::kRuns > 1 ? row / Batch<C>::kRunLength : i];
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
    for (int i = 0; i < C::kWidth / 2; ++i) {
      const int factor =
          C::kSwapped ? i / 4 * 2 + i % 2 : i / (Batch<C>::kRunLength / 2) * 2 + i / 2 % 2;
      acc[i] = fmaf(partial[i], factors_[factor], acc[i]);
    }
  }

 private:
  float tokens_[kTokens], runs_[kRuns], factors_[kTokens * kRuns];
};

template <class C>
class BlockScaledConsumer {
  static constexpr int kMmaAccumulators = C::kWidth / 2, kPartials = C::kTile.partials();
  static constexpr int kUnrolled = 8;

 public:
  __device__ explicit BlockScaledConsumer(const Cta<C>& cta)
      : cta_(cta),
        stages_(cta),
        tiles_(cta),
        first_token_(warp_uniform(cta.first_accumulator().token, cta.lane)) {
    stages_.wait_for_next();
    cta.header().mainloop.scales_full[0].wait(0);
  }

  template <class Unused>
  __device__ __forceinline__ void run(float (&acc)[C::kAccumulators], int, Unused) {
    // Two copies of the loop, since it has no time for a branch around the fence.
    C::Mainloop::gathers(cta_) ? run_tile<true>(acc) : run_tile<false>(acc);
  }

 private:
  template <bool kGathered>
  __device__ __forceinline__ void run_tile(float (&acc)[C::kAccumulators]) {
    static_assert(Batch<C>::kSteps % kUnrolled == 0);
    const auto scales_of = [&](unsigned step) {
      const float* const batch = cta_.header().mainloop.scales[batch_.stage];
      step %= Batch<C>::kSteps;
      return StepScales{batch + Batch<C>::token_at(step, first_token_),
                        batch + Batch<C>::run_at(step, 0)};
    };
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
    const unsigned steps = cta_.steps;
    unsigned done = 0;
#pragma unroll 1
    for (; done + kUnrolled <= steps; done += kUnrolled) {
      run_steps<kUnrolled, kGathered>(
          acc, scales_of(Batch<C>::kSteps == kUnrolled ? 0 : done), [&] {
            if (Batch<C>::kSteps == kUnrolled || (done + kUnrolled) % Batch<C>::kSteps == 0)
              next_batch();
          });
    }
#pragma unroll 1
    for (; done + 2 <= steps; done += 2) run_steps<2, kGathered>(acc, scales_of(done), [] {});
    if (done < steps) run_steps<1, kGathered>(acc, scales_of(done), [] {});
    if (steps % Batch<C>::kSteps) next_batch();
  }

  __device__ __forceinline__ void next_batch() {
    auto& storage = cta_.header().mainloop;
    __syncwarp();
    if (cta_.lane == 0) storage.scales_empty[batch_.stage].arrive();
    batch_.advance(2);
    storage.scales_full[batch_.stage].wait(batch_.parity);
  }

  // A job is one MMA tile of one step. The first stage is full on entry, and the next one on
  // return. `at_last` runs beside the last wgmma, once every scale has been read.
  template <int kSteps, bool kGathered, class AtLast>
  __device__ __forceinline__ void run_steps(float (&acc)[C::kAccumulators], StepScales scales,
                                            AtLast at_last) {
    constexpr int kJobs = kSteps * C::kMmaTiles;
    float partials[kPartials][kMmaAccumulators];
    int stages[kSteps];
    const auto start = [&](int job) {
      const int step = job / C::kMmaTiles, mma_tile = job % C::kMmaTiles;
      if (mma_tile == 0) stages[step] = stages_.take_next();
      if (kGathered && mma_tile == 0) fence_async_proxy();
      cute::warpgroup_arrive();
      tiles_.multiply(partials[job % kPartials], stages[step], mma_tile, false);
      cute::warpgroup_commit_batch();
    };

#pragma unroll
    for (int job = 0; job < kJobs; ++job) {
      const int step = job / C::kMmaTiles, mma_tile = job % C::kMmaTiles;
      const bool ends_step = mma_tile == C::kMmaTiles - 1,
                 runs_ahead = kPartials == 2 && job + 1 < kJobs;
      StepFactors<C> factors({scales.tokens + Batch<C>::token_at(step, 0),
                              scales.runs + (Batch<C>::run_at(step, 0) - Batch<C>::run_at(0, 0))},
                             cta_.strip_row(mma_tile), mma_tile);
      if (kPartials == 1 || job == 0) start(job);
      if (runs_ahead) {
        if (job == 0 && ends_step) stages_.wait_for_next();
        start(job + 1);
      }
      factors.combine();
      if (job + 1 == kJobs) at_last();
      runs_ahead ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
      pin_registers(partials[job % kPartials]);
      if (ends_step) stages_.release(stages[step]);
      factors.add(partials[job % kPartials], acc + mma_tile * kMmaAccumulators);
      pin_registers(acc);
      // The next job to start, if it needs a new stage and this is the last chance to wait.
      const int started = job + 1 + runs_ahead;
      if (started % C::kMmaTiles == 0 && (started < kJobs || !runs_ahead)) stages_.wait_for_next();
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
