// The warps that load a grouped GEMM's operands. One descriptor spans all tokens, so groups need no
// padding, and a tile's load may run on into the next group, whose results it does not write. CTAs
// of a cluster differ in channels, and share their tokens.
#pragma once

#include "gemm/mainloop/gather.cuh"
#include "gemm/mainloop/group_scales.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"
#include "gemm/params.h"

namespace qgemm {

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
    if (is_free && gathers(cta)) Gather<C>(cta).run();
  }

  template <class C>
  static __device__ __forceinline__ void load(const Cta<C>& cta) {
    using Hint = cute::TMA::CacheHintSm90;
    constexpr unsigned kZipped = C::kTile.zipped_rows();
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
        if ((C::kNarrows || C::kSkips) && step == 0) cta.scheduler.tokens_in(stage) = tokens;
        full.arrive_and_expect((gathered ? 0 : tokens) * C::kDepth * kStep +
                               C::kChannels * C::kWeightBytes + group_scale_bytes(cta));
        uint8_t* const weights = weight_tile(cta, stage);
        if (cta.gated()) {
          cute::SM90_TMA_LOAD_5D::copy(&maps.weights, &full.state, weight_hint, weights, column, 0,
                                       0, origin.channel / (2 * kZipped), origin.group);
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
