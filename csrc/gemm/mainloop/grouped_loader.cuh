// The warps that load a grouped GEMM's operands. One descriptor spans all tokens, so groups need no
// padding, and a tile's load may run on into the next group, whose results it does not write. CTAs
// of a cluster differ in channels, and share their tokens.
#pragma once

#include "gemm/mainloop/group_scales.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"
#include "gemm/params.h"

namespace qgemm {

// TMA cannot gather. Eight lanes copy eight rows in turn, to where TMA's swizzle would put them.
template <class C>
__device__ __forceinline__ void gather_tokens(const Cta<C>& cta) {
  constexpr int kUnit = 16, kLanes = kStep / kUnit, kBatchRows = 32 * gathering_warps(C::kPromoted);
  constexpr int kBatches = divide_up(C::kTokens, kBatchRows);
  const auto& params = cta.params;
  Header<C>& header = cta.header();
  const int thread = 32 * (kSpareWarp - cta.warp) + cta.lane;
  const int my_row = thread / kLanes * kLanes, my_unit = thread % kLanes;

  const uint32_t pitch = params.gemm.a.pitch * (C::kDepth * kStep / C::kStepK);  // in bytes

  Cursor cursor{0, 1};
  cta.for_each_tile([&](typename C::Origin origin) {
    const int tokens = origin.token_end - origin.token;
    uint32_t sources[kBatches];
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      sources[i] = params.loads.sources[origin.token + min(kBatchRows * i + thread, tokens - 1)];
    }
    const uint8_t* from = static_cast<const uint8_t*>(params.gemm.a.data) + my_unit * kUnit;
#pragma unroll 1
    for (int step = 0; step < cta.steps;
         ++step, from += C::kDepth * kStep, cursor.advance(params.stages)) {
      uint32_t to =
          shared_address(token_tile(cta, cursor.stage)) + my_row * kStep + my_unit * kUnit;
      header.empty[cursor.stage].wait(cursor.parity);
      // Unrolled, this would spill. So `sources` goes round instead.
#pragma unroll 1
      for (int first = 0; first < C::kTokens; first += kBatchRows, to += kBatchRows * kStep) {
        const uint32_t own = sources[0];
#pragma unroll
        for (int i = 0; i < kBatches; ++i) sources[i] = i + 1 < kBatches ? sources[i + 1] : own;
        if (first >= tokens) continue;
#pragma unroll
        for (int row = 0; row < kLanes; ++row) {
          const uint64_t source = __shfl_sync(~0u, own, row, kLanes);
#pragma unroll
          for (int panel = 0; panel < C::kDepth; ++panel) {
            stream_words(first + my_row < tokens,
                         (to ^ row * kUnit) + (panel * C::kTokens + row) * kStep,
                         from + source * pitch + panel * kStep);
          }
        }
      }
      header.full[cursor.stage].arrive_after_copies();
    }
  });
  if constexpr (C::kPromoted) {  // as in StageProducer::close
    header.empty[cursor.stage].wait(cursor.parity);
    header.full[cursor.stage].arrive();
  }
  wait_for_copies();
}

struct GroupedLoader {
  using Loads = GroupedLoads;

  template <class C>
  static __device__ __forceinline__ void prefetch(const typename C::Params& params) {
    cute::prefetch_tma_descriptor(&params.maps.weights);
#pragma unroll
    for (int i = 0; i < C::kTokens / C::kGranule; ++i) {
      cute::prefetch_tma_descriptor(&params.maps.tokens[i]);
    }
  }

  template <class C>
  static __device__ int stage_arrivals(const Cta<C>& cta) {
    return cta.params.loads.stage_arrivals;
  }

  // Whether cp.async brings the tokens. If so, consumers need a proxy fence before each wgmma.
  template <class C>
  static __device__ bool gathers(const Cta<C>& cta) {
    return cta.params.loads.sources;
  }

  template <class C>
  static __device__ __forceinline__ void assist(const Cta<C>& cta) {
    const bool is_free = cta.warp > kSpareWarp - gathering_warps(C::kPromoted);
    if (is_free && gathers(cta)) gather_tokens(cta);
  }

  template <class C>
  static __device__ __forceinline__ void load(const Cta<C>& cta) {
    using Hint = cute::TMA::CacheHintSm90;
    const Loads::Maps& maps = cta.params.maps;
    const bool shared = cta.cluster.y > 1, gathered = gathers(cta);

    StageProducer<C> stages(cta);
    cta.for_each_tile([&](typename C::Origin origin) {
      const int granules = divide_up<unsigned>(origin.token_end - origin.token, C::kGranule);
      const int tokens = granules * C::kGranule, offset = cta.place.y * tokens / 2;
      const CUtensorMap* const map = &maps.tokens[granules - 1];
      const bool read_once = cta.scheduler.rows_in(origin.group) <= C::kTokens;
      const auto weight_hint = uint64_t(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
      const auto token_hint = uint64_t(Hint::EVICT_NORMAL);
#pragma unroll 1
      for (int step = 0; step < cta.steps; ++step, stages.advance()) {
        const int stage = stages.acquire();
        if (!cute::elect_one_sync()) continue;
        Barrier& full = cta.header().full[stage];
        const int k = step * C::kStepK, column = step * C::kWeightBytes;
        if (C::kNarrows && step == 0) cta.scheduler.tokens_in(stage) = tokens;
        full.arrive_and_expect((gathered ? 0 : tokens) * C::kDepth * kStep +
                               C::kChannels * C::kWeightBytes + group_scale_bytes(cta));
        uint8_t* const weights = weight_tile(cta, stage);
        if (cta.gated()) {
          cute::SM90_TMA_LOAD_5D::copy(&maps.weights, &full.state, weight_hint, weights, column, 0,
                                       0, origin.channel / (2 * kZippedRows), origin.group);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&maps.weights, &full.state, weight_hint, weights, column,
                                       origin.channel, origin.group);
        }
        if constexpr (C::kMixed) load_group_scales(cta, origin, k, stage, weight_hint);
        if (gathered) continue;
#pragma unroll
        for (int panel = 0; panel < C::kDepth; ++panel) {
          uint8_t* const to = token_tile(cta, stage) + (panel * C::kTokens + offset) * kStep;
          const int first = k + panel * C::kStepK / C::kDepth;
          if (shared) {
            cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, &full.state, 0b11, token_hint, to, first,
                                                   origin.token + offset);
          } else {
            cute::SM90_TMA_LOAD_2D::copy(map, &full.state, token_hint, to, first, origin.token);
          }
        }
      }
    });
    stages.close();
  }
};

}  // namespace qgemm
