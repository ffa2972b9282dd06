// The warp that feeds a promoted mainloop its block scales.
//
// They come in batches of steps, since each time that 32 lanes arrive on a barrier the tensor cores
// lose shared memory for 100 cycles. They lose a few more for each cache line that a copy touches,
// so dense and grouped GEMMs each have a way for the layout that they usually meet. Places past an
// edge keep stale scales, for results that are never written.
#pragma once

#include "epilogue/arithmetic.h"
#include "gemm/cta.cuh"
#include "gemm/gemm.h"

namespace qgemm {

// In a batch, each step has its tokens' scales and then its runs'. An unswapped grouped tile has
// instead four steps of each token together, as row-major scales do, and the runs' last.
template <class Shape>
struct Batch {
  static constexpr int kSteps = Shape::kTile.batch_steps(), kSize = Shape::kTile.batch_scales();
  static constexpr int kRuns = Shape::kTile.runs(), kRunLength = Shape::kTile.run_length();
  static constexpr int kTokens = Shape::kTokens, kStepScales = Shape::kTile.step_scales();
  static constexpr bool kByToken = Shape::kGrouped && !Shape::kSwapped;

  static __device__ constexpr int token_at(int step, int token) {
    return kByToken ? (step / 4 * kTokens + token) * 4 + step % 4 : step * kStepScales + token;
  }
  static __device__ constexpr int run_at(int step, int run) {
    return kByToken ? kSteps * kTokens + step * kRuns + run : step * kStepScales + kTokens + run;
  }
};

// Each of these copies `steps` steps from `first`, of the tile at `origin`, into the batch `to`.

template <class C>
__device__ __forceinline__ void copy_run_scales(const Cta<C>& cta, typename C::Origin origin,
                                                int first, int steps, float* to) {
  const Gemm& gemm = cta.params.gemm;
  const BlockScales& scales = gemm.channel_blocks;
  const int step = cta.lane % Batch<C>::kSteps;
  const float* const from = scales.data + C::Scheduler::group(origin) * scales.group_stride +
                            (first + step) * scales.k_stride;
#pragma unroll
  for (int done = 0; done < Batch<C>::kRuns; done += 32 / Batch<C>::kSteps) {
    const unsigned run = done + cta.lane / Batch<C>::kSteps;
    const unsigned channel = origin.channel + run * Batch<C>::kRunLength;
    if (step < steps && run < Batch<C>::kRuns && channel < gemm.n) {
      const unsigned row = cta.gated() ? (origin.channel + run * gemm.n) / 2 : channel;
      copy_word(to + Batch<C>::run_at(step, run), from + row / kScaleBlock * scales.stride);
    }
  }
}

// For any strides. A lane keeps to one step, so that a copy touches few lines in either layout.
template <class C>
__device__ __forceinline__ void copy_token_scales(const Cta<C>& cta, typename C::Origin origin,
                                                  int first, int steps, float* to) {
  constexpr int kAtOnce = 32 / Batch<C>::kSteps;
  const BlockScales& scales = cta.params.gemm.token_blocks;
  const int step = cta.lane % Batch<C>::kSteps, token = cta.lane / Batch<C>::kSteps;
  const int tokens = step < steps ? min(cta.token_end(origin) - origin.token, C::kTokens) : 0;
  const float* from =
      scales.data + (first + step) * scales.k_stride + (origin.token + token) * scales.stride;
  if constexpr (C::kGrouped) from += origin.group * scales.group_stride;
#pragma unroll 4
  for (int i = token; i < tokens; i += kAtOnce, from += kAtOnce * scales.stride) {
    copy_word(to + Batch<C>::token_at(step, i), from);
  }
}

// For a dense GEMM's column-major scales: by TMA, a step at a time.
template <class C>
__device__ __forceinline__ void load_scale_columns(const Cta<C>& cta, Position origin, int first,
                                                   int steps, float* to, Barrier& full) {
  const BlockScales& scales = cta.params.gemm.token_blocks;
  const int bytes = min(cta.params.gemm.m - origin.token, C::kTokens) * int(sizeof(float));
  steps = min(steps, Batch<C>::kSteps);
  if (bytes > 0 && cute::elect_one_sync()) {
    const float* from = scales.data + first * scales.k_stride + origin.token;
    full.expect(steps * bytes);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, from += scales.k_stride) {
      copy_bulk(to + Batch<C>::token_at(step, 0), from, bytes, full);
    }
  }
  __syncwarp();
}

// For a grouped GEMM's column-major scales, as masked groups often have: a line at a time.
template <class C>
__device__ __forceinline__ void copy_group_columns(const Cta<C>& cta, typename C::Origin origin,
                                                   int first, int steps, float* to) {
  const BlockScales& scales = cta.params.gemm.token_blocks;
  const int left = origin.token_end - origin.token - cta.lane;
  const float* from = scales.data + origin.group * scales.group_stride + first * scales.k_stride +
                      origin.token + cta.lane;
#pragma unroll 1
  for (int step = 0; step < min(steps, Batch<C>::kSteps); ++step, from += scales.k_stride) {
    float* const own = to + Batch<C>::token_at(step, cta.lane);
#pragma unroll
    for (int i = 0; i < C::kTokens; i += 32) {
      if (i < left) copy_word(own + Batch<C>::token_at(0, i), from + i);
    }
  }
  __syncwarp();
}

// For a grouped GEMM's row-major scales: by TMA, four steps at a time.
template <class C>
__device__ __forceinline__ void load_scale_rows(const Cta<C>& cta, Position origin, int first,
                                                float* to, Barrier& full) {
  if (cute::elect_one_sync()) {
    full.expect(Batch<C>::kSteps * C::kTokens * sizeof(float));
#pragma unroll
    for (int step = 0; step < Batch<C>::kSteps; step += 4) {
      cute::SM90_TMA_LOAD_2D::copy(&cta.params.maps.scale_rows, &full.state,
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   to + Batch<C>::token_at(step, 0), first + step, origin.token);
    }
  }
  __syncwarp();
}

template <class C>
__device__ __forceinline__ void load_block_scales(const Cta<C>& cta) {
  auto& storage = cta.header().mainloop;
  const bool absent = !cta.params.gemm.token_blocks.data;  // as with fast_accum=False
  if (absent) {
#pragma unroll 1
    for (int i = cta.lane; i < Batch<C>::kSize; i += 32) {
      storage.scales[0][i] = storage.scales[1][i] = kNoScale;
    }
  }

  Cursor cursor{0, 1};
  bool started = false;
  cta.for_each_tile([&](typename C::Origin origin) {
#pragma unroll 1
    for (int done = 0; done < cta.steps; done += Batch<C>::kSteps, cursor.advance(2)) {
      Barrier& full = storage.scales_full[cursor.stage];
      float* const to = storage.scales[cursor.stage];
      const int first = cta.first_step + done, steps = cta.steps - done;
      storage.scales_empty[cursor.stage].wait(cursor.parity);
      if (!started) wait_for_predecessor(), started = true;
      if (absent) {
        full.arrive();
        continue;
      }
      copy_run_scales(cta, origin, first, steps, to);
      if (!cta.params.loads.scales_in_quads) {
        if constexpr (C::kGrouped) {
          cta.params.gemm.token_blocks.stride == 1
              ? copy_group_columns(cta, origin, first, steps, to)
              : copy_token_scales(cta, origin, first, steps, to);
        } else {
          copy_token_scales(cta, origin, first, steps, to);
        }
      } else if constexpr (Batch<C>::kByToken) {
        load_scale_rows(cta, origin, first, to, full);
      } else if constexpr (!C::kGrouped) {
        load_scale_columns(cta, origin, first, steps, to, full);
      }
      full.arrive_after_copies();
    }
  });
  storage.scales_empty[cursor.stage].wait(cursor.parity);  // consumers wait for one batch more
  storage.scales_full[cursor.stage].arrive();
  wait_for_copies();
}

}  // namespace qgemm
