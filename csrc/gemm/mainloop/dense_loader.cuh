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

// Asks L2 for one operand some steps before the loads do, so that those never wait for DRAM. The
// `readers` clusters that read the same rows at the same time take turns.
template <class C, bool kOfWeights>
class Prefetcher {
 public:
  __device__ Prefetcher(const Cta<C>& cta, int readers) : cta_(cta), readers_(readers) {}

  // Follows each load.
  __device__ __forceinline__ void advance() {
    if (readers_ == 0) return;
    if (step_ == cta_.steps) tile_ = cta_.next_tile(tile_), step_ = 0, map_ = nullptr;
    if (!cta_.exists(tile_)) return;
    if (!map_) enter();
    if (turn_ == 0 && cute::elect_one_sync()) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(map_, (cta_.first_step + step_) * kStep, row_);
    }
    turn_ = (turn_ ? turn_ : readers_) - 1;
    ++step_;
  }

 private:
  __device__ __forceinline__ void enter() {
    const auto& params = cta_.params;
    const Position origin = cta_.scheduler.origin_of(cta_, tile_);
    const Position at = params.schedule.raster.at(tile_);
    if constexpr (kOfWeights) {
      const Share<C::kChannels, kStep> share(params.loads.weights, params.maps.weights,
                                             origin.channel, cta_.cluster.x, cta_.place.x);
      map_ = share.map, row_ = share.row;
    } else {
      const Share<C::kTokens, kStep> share(params.loads.tokens, params.maps.tokens, origin.token,
                                           cta_.cluster.y, cta_.place.y);
      map_ = share.map, row_ = share.row;
    }
    turn_ = unsigned(kOfWeights ? at.token : at.channel) % readers_;
  }

  const Cta<C>& cta_;
  const int readers_;
  int tile_ = cta_.first_tile(), step_ = min(cta_.params.trial.ahead, cta_.steps), row_, turn_;
  const CUtensorMap* map_ = nullptr;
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
    if (cta.warp != kSpareWarp || loads.early_steps == 0) return;
    const Position origin = cta.scheduler.origin_of(cta, cta.first_tile());
    if (origin.token >= C::kTokens * cta.cluster.x || !cute::elect_one_sync()) return;
    const Share<C::kChannels, C::kWeightBytes> weights(loads.weights, cta.params.maps.weights,
                                                       origin.channel, cta.cluster.x, cta.place.x);
    const int end = cta.first_step + min(cta.steps, loads.early_steps);
#pragma unroll 1
    for (int step = cta.first_step; step < end; ++step) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(weights.map, weight_column<C>(step), weights.row);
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
    // TRIAL: `kLarge`, and each use of `trial`.
    constexpr bool kLarge = C::kTokens >= 128 && C::kChannels >= 96 && !C::kMixed && !C::kSparse;
    const Trial& trial = cta.params.trial;
    const Hint weight_hint = kLarge                    ? Hint(trial.weight_hint)
                             : loads.weights_read_once ? Hint::EVICT_FIRST
                                                       : Hint::EVICT_NORMAL;
    Prefetcher<C, true> next_weights(cta, trial.weight_readers);
    Prefetcher<C, false> next_tokens(cta, trial.token_readers);
    const auto look_ahead = [&] {
      if (kLarge && trial.ahead) next_weights.advance(), next_tokens.advance();
    };

    StageProducer<C> stages(cta);
    cta.for_each_tile([&](Position origin) {
      const Share<C::kTokens, kStep> tokens(loads.tokens, maps.tokens, origin.token, cluster.y,
                                            place.y);
      const Share<C::kChannels, C::kWeightBytes> weights(loads.weights, maps.weights,
                                                         origin.channel, cluster.x, place.x);
      const PositionShare<C> positions(loads.weights, origin.channel, place.x);
#pragma unroll 1
      for (int step = 0; step < cta.steps; ++step, stages.advance(), look_ahead()) {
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
                      kLarge ? Hint(trial.token_hint) : Hint::EVICT_NORMAL);
        }
      }
    });
    stages.close();
  }
};

}  // namespace qgemm
