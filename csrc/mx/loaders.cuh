// The warps that fill the stages.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/mx.cuh"
#include "mx/block.cuh"

namespace qgemm::mx {

constexpr int kReorderingWarps = 2;

using Hint = cute::TMA::CacheHintSm90;

// One thread calls `load(step, stage)` for each step, once its stage is empty.
template <class C, class Load>
__device__ __forceinline__ void fill_stages(const Memory<C>& memory, const Work<C>& work,
                                            Load load) {
  Cursor cursor{0, 1};
#pragma unroll 1
  for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
    memory.header().empty[cursor.stage].wait(cursor.parity);
    if (cute::elect_one_sync()) load(step, cursor.stage);
    cursor.advance(memory.stages);
  }
}

template <class C>
__device__ __forceinline__ void load_weights(const Params& params, const Memory<C>& memory,
                                             const Work<C>& work) {
  const auto hint = uint64_t(params.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  fill_stages(memory, work, [&](int step, int stage) {
    Barrier& full = memory.header().full[stage];
    full.arrive_and_expect(C::kWeightBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_3D::copy(&params.weights, &full.state, hint,
                                   memory.weights(stage) + half * C::kWeightBytes / 2, step * kStep,
                                   half ? work.upper : work.channel, work.group);
    }
  });
}

template <class C>
__device__ __forceinline__ void load_tokens(const Params& params, const Memory<C>& memory,
                                            const Work<C>& work) {
  const int bytes = round_up(work.tokens, params.box_tokens) * C::kPanels * kStep;
  Barrier* const barriers = params.product.staged ? memory.header().full : memory.header().landed;
  fill_stages(memory, work, [&](int step, int stage) {
    barriers[stage].arrive_and_expect(bytes);
#pragma unroll 1
    for (int row = 0; row < work.tokens; row += params.box_tokens) {
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        cute::SM90_TMA_LOAD_2D::copy(&params.tokens, &barriers[stage].state,
                                     uint64_t(Hint::EVICT_NORMAL),
                                     memory.tokens(stage) + panel * C::kPanelBytes + row * kStep,
                                     step * C::kValues + panel * kPanel, work.first_token + row);
      }
    }
  });
}

// Puts tokens that were not staged in the weights' order of K, in place. A warp takes 128 values
// of 8 tokens at a time.
template <class C>
__device__ __forceinline__ void reorder_tokens(const Params& params, const Memory<C>& memory,
                                               const Work<C>& work, int warp) {
  constexpr int kRuns = C::kValues / 128;
  const int lane = threadIdx.x % 32, row = lane % 8;
  const auto offset_of = [&](int k) {
    return k / kPanel * C::kPanelBytes + row * kStep + (k % kPanel / 8 ^ row) * 16;
  };
  const int pieces = divide_up(work.tokens, 8) * kRuns;

  Cursor cursor{0, 0};
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    memory.header().landed[cursor.stage].wait(cursor.parity);
#pragma unroll 1
    for (int piece = warp; piece < pieces; piece += kReorderingWarps) {
      uint8_t* const run = memory.tokens(cursor.stage) + piece / kRuns * 8 * kStep +
                           piece % kRuns * 2 * C::kPanelBytes;
      uint4 packets[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        packets[t] =
            *reinterpret_cast<uint4*>(run + offset_of(source_of(C::kElement, lane / 8, t)));
      }
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        *reinterpret_cast<uint4*>(run + offset_of(lane / 8 * 32 + 8 * j)) = reorder(packets, j);
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) memory.header().full[cursor.stage].arrive();
    cursor.advance(params.stages);
  }
}

}  // namespace qgemm::mx
