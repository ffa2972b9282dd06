// The warp that loads the operands of a GEMM without groups.
#pragma once

#include "gemm/mainloop/group_scales.cuh"
#include "gemm/mainloop/stages.cuh"
#include "gemm/mainloop/tiles.cuh"
#include "gemm/params.h"

namespace qgemm {

// A CTA's part in loading one operand's tile of kRows rows, which `sharers` CTAs use. Every
// CTA loads something, since its partners' progress must depend on its own.
template <int kRows, int kRowBytes>
struct Share {
  const CUtensorMap* map;
  int row, smem_offset;
  int tile_bytes;  // from all the sharers together

  __device__ __forceinline__ Share(const Shares& shares, const OperandMaps& maps, int origin,
                                   int sharers, int place) {
    const int whole = min(max(shares.whole - origin / kRows * sharers, 0), sharers);
    map = place < whole ? &maps.whole : &maps.edge;
    row = min(origin + place * shares.rows, shares.last_row);
    smem_offset = place * shares.rows * kRowBytes;
    tile_bytes = (whole * shares.rows + (sharers - whole) * shares.edge_rows) * kRowBytes;
  }

  __device__ __forceinline__ void load(uint8_t* tile, int k, Barrier& full, int sharers,
                                       uint16_t ctas, cute::TMA::CacheHintSm90 hint) const {
    if (sharers > 1) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, &full.state, ctas, uint64_t(hint),
                                             tile + smem_offset, k, row);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(map, &full.state, uint64_t(hint), tile + smem_offset, k, row);
    }
  }
};

// The same for the positions of sparse weights. Their boxes are so small that TMA may fill the
// strips past the edge.
template <class C>
struct PositionShare {
  static constexpr int kTileBytes = C::kChannels / kStripRows * kPositionBytes<C>;
  int strip, smem_offset;

  __device__ __forceinline__ PositionShare(const Shares& shares, int origin, int place) {
    const int strips_before = place * shares.rows / kStripRows;
    strip = origin / kStripRows + strips_before;
    smem_offset = strips_before * kPositionBytes<C>;
  }

  __device__ __forceinline__ void load(const CUtensorMap* map, uint8_t* tile, int k, Barrier& full,
                                       int sharers, uint16_t ctas,
                                       cute::TMA::CacheHintSm90 hint) const {
    if (sharers > 1) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, &full.state, ctas, uint64_t(hint),
                                             tile + smem_offset, 0, k / kSpan, strip);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(map, &full.state, uint64_t(hint), tile + smem_offset, 0,
                                   k / kSpan, strip);
    }
  }
};

// Where a step of weights starts, in the elements of their tensor map.
template <class C>
__device__ __forceinline__ int weight_column(int step) {
  return step * (C::kMixed ? C::kWeightBytes : C::kStepK >> C::kSparse);
}

struct DenseLoader {
  using Loads = DenseLoads;

  template <class C>
  static __device__ __forceinline__ void prefetch(const typename C::Params& params) {
    const Loads::Maps& maps = params.maps;
    cute::prefetch_tma_descriptor(&maps.weights.whole);
    cute::prefetch_tma_descriptor(params.loads.tokens.whole ? &maps.tokens.whole
                                                            : &maps.tokens.edge);
    if (C::kSparse) cute::prefetch_tma_descriptor(&maps.positions);
  }

  template <class C>
  static __device__ __forceinline__ void prefetch_rest(const Cta<C>& cta) {
    cute::prefetch_tma_descriptor(&cta.params.maps.weights.edge);
    cute::prefetch_tma_descriptor(&cta.params.maps.tokens.edge);
  }

  template <class C>
  static __device__ int stage_arrivals(const Cta<C>&) {
    return 1;
  }

  template <class C>
  static __device__ bool gathers(const Cta<C>&) {
    return false;
  }

  // Brings the first weights to L2 while the kernel before ends. L2 is coherent, so this is safe
  // even if that kernel writes them.
  template <class C>
  static __device__ __forceinline__ void assist(const Cta<C>& cta) {
    const Loads& loads = cta.params.loads;
    if (cta.warp != kSpareWarp) return;
    const Position origin = cta.scheduler.origin_of(cta, cta.first_tile());
    if (origin.token >= C::kTokens * cta.cluster.x || !cute::elect_one_sync()) return;
    const Share<C::kChannels, C::kWeightBytes> weights(loads.weights, cta.params.maps.weights,
                                                       origin.channel, cta.cluster.x, cta.place.x);
    const int end = cta.first_step + min(cta.steps, loads.early_steps);
#pragma unroll 1
    for (int step = cta.first_step; step < end; ++step) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(weights.map, weight_column<C>(step), weights.row);
      if constexpr (C::kMixed) prefetch_group_scales(cta, origin, step * C::kStepK);
    }
  }

  template <class C>
  static __device__ __forceinline__ void load(const Cta<C>& cta) {
    using Hint = cute::TMA::CacheHintSm90;
    const Loads& loads = cta.params.loads;
    const Loads::Maps& maps = cta.params.maps;
    const dim3 cluster = cta.cluster, place = cta.place;
    const uint16_t same_tokens = loads.same_tokens << cta.rank(place.x, 0, place.z);
    const uint16_t same_weights = (1 << cluster.x) - 1 << cta.rank(0, place.y, place.z);
    const Hint weight_hint = loads.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;

    StageProducer<C> stages(cta);
    cta.for_each_tile([&](Position origin) {
      const Share<C::kTokens, kStep> tokens(loads.tokens, maps.tokens, origin.token, cluster.y,
                                            place.y);
      const Share<C::kChannels, C::kWeightBytes> weights(loads.weights, maps.weights,
                                                         origin.channel, cluster.x, place.x);
      const PositionShare<C> positions(loads.weights, origin.channel, place.x);
#pragma unroll 1
      for (int step = 0; step < cta.steps; ++step, stages.advance()) {
        const int stage = stages.acquire();
        if (!cute::elect_one_sync()) continue;
        const int k = (cta.first_step + step) * C::kStepK;
        Barrier& full = cta.header().full[stage];
        full.arrive_and_expect(C::kDepth * tokens.tile_bytes + weights.tile_bytes +
                               positions.kTileBytes + group_scale_bytes(cta));
        const int column = weight_column<C>(cta.first_step + step);
        weights.load(weight_tile(cta, stage), column, full, cluster.x, same_weights, weight_hint);
        if constexpr (C::kSparse) {
          positions.load(&maps.positions, metadata_tile(cta, stage), k, full, cluster.x,
                         same_weights, weight_hint);
        }
        if constexpr (C::kMixed) load_group_scales(cta, origin, k, stage, uint64_t(weight_hint));
#pragma unroll
        for (int panel = 0; panel < C::kDepth; ++panel) {
          tokens.load(token_tile(cta, stage) + panel * C::kTokens * kStep,
                      k + panel * C::kStepK / C::kDepth, full, cluster.y, same_tokens,
                      Hint::EVICT_NORMAL);
        }
      }
    });
    stages.close();
  }
};

}  // namespace qgemm
