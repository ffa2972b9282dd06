// A consumer warp's walk along K, with each step's partial sum scaled and added in float32.
//
// While one warpgroup adds, another multiplies. Beside a running wgmma an instruction takes two or
// three cycles and a branch twenty, so the tensor cores stay busy only if nothing but the additions
// stands between two wgmmas. Hence steps are unrolled, scales are fetched before their wgmma, and
// the wait for a stage lies among the additions of the step before. The wait for a batch of scales
// lies beside the last wgmma of the batch before.
#pragma once

#include "epilogue/visitor.cuh"
#include "gemm/cta.cuh"
#include "gemm/mainloop/stages.cuh"

namespace qgemm::tiled {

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
                       kRuns = C::kSwapped ? 1 : C::kRuns;

 public:
  __device__ __forceinline__ StepFactors(StepScales scales, int row, int mma_tile) {
    const float* tokens =
        static_cast<const float*>(__builtin_assume_aligned(scales.tokens, C::kSwapped ? 8 : 4));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      tokens_[i] = tokens[C::token_scale_at(
          0, C::kSwapped ? i / 2 * 8 + i % 2 : mma_tile * kMmaRows + 8 * i)];
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs_[i] = scales.runs[C::kSwapped && C::kRuns > 1 ? row / C::kRunLength : i];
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
      const int factor = C::kSwapped ? i / 4 * 2 + i % 2 : i / (C::kRunLength / 2) * 2 + i / 2 % 2;
      acc[i] = fmaf(partial[i], factors_[factor], acc[i]);
    }
  }

 private:
  float tokens_[kTokens], runs_[kRuns], factors_[kTokens * kRuns];
};

template <class C>
class PromotedMainloop {
  static constexpr int kMmaAccumulators = C::kWidth / 2, kPartials = C::kTile.partials();
  static constexpr int kUnrolled = 8;

 public:
  __device__ explicit PromotedMainloop(const Cta<C>& cta)
      : cta_(cta),
        stages_(cta),
        first_token_(warp_uniform(first_accumulator(cta).token, cta.lane)) {
    stages_.wait_for_next();
    cta.header().scales_full[0].wait(0);
  }

  template <class Unused>
  __device__ __forceinline__ void run(float (&acc)[C::kAccumulators], int, Unused) {
    static_assert(C::kBatchSteps % kUnrolled == 0);
    const auto scales_of = [&](unsigned step) {
      const float* const batch = cta_.header().scales[batch_.stage];
      step %= C::kBatchSteps;
      return StepScales{batch + C::token_scale_at(step, first_token_),
                        batch + C::run_scale_at(step, 0)};
    };
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
    const unsigned steps = cta_.steps;
    unsigned done = 0;
#pragma unroll 1
    for (; done + kUnrolled <= steps; done += kUnrolled) {
      run_steps<kUnrolled>(acc, scales_of(C::kBatchSteps == kUnrolled ? 0 : done), [&] {
        if (C::kBatchSteps == kUnrolled || (done + kUnrolled) % C::kBatchSteps == 0) next_batch();
      });
    }
#pragma unroll 1
    for (; done + 2 <= steps; done += 2) run_steps<2>(acc, scales_of(done), [] {});
    if (done < steps) run_steps<1>(acc, scales_of(done), [] {});
    if (steps % C::kBatchSteps) next_batch();
  }

 private:
  __device__ __forceinline__ void next_batch() {
    Header<C>& header = cta_.header();
    __syncwarp();
    if (cta_.lane == 0) header.scales_empty[batch_.stage].arrive();
    batch_.advance(2);
    header.scales_full[batch_.stage].wait(batch_.parity);
  }

  // A job is one MMA tile of one step. The first stage is full on entry, and the next one on
  // return. `at_last` runs beside the last wgmma, once every scale has been read.
  template <int kSteps, class AtLast>
  __device__ __forceinline__ void run_steps(float (&acc)[C::kAccumulators], StepScales scales,
                                            AtLast at_last) {
    constexpr int kJobs = kSteps * C::kMmaTiles;
    float partials[kPartials][kMmaAccumulators];
    int stages[kSteps];
    const auto start = [&](int job) {
      const int step = job / C::kMmaTiles, mma_tile = job % C::kMmaTiles;
      if (mma_tile == 0) stages[step] = stages_.take_next();
      cute::warpgroup_arrive();
      stages_.multiply(partials[job % kPartials], stages[step], mma_tile, false);
      cute::warpgroup_commit_batch();
    };

#pragma unroll
    for (int job = 0; job < kJobs; ++job) {
      const int step = job / C::kMmaTiles, mma_tile = job % C::kMmaTiles;
      const bool ends_step = mma_tile == C::kMmaTiles - 1,
                 runs_ahead = kPartials == 2 && job + 1 < kJobs;
      StepFactors<C> factors({scales.tokens + C::token_scale_at(step, 0),
                              scales.runs + (C::run_scale_at(step, 0) - C::run_scale_at(0, 0))},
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
  Stages<C> stages_;
  Cursor batch_{0, 0};
  int first_token_;
};

}  // namespace qgemm::tiled
