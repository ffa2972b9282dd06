// The warp that loads a dense or a sparse GEMM's operands.
#pragma once

#include "epilogue/vectors.cuh"
#include "gemm/dense_params.h"

namespace qgemm::dense {

using namespace tiled;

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
  static constexpr int kStripBytes = C::kSpans * kStripSpanBytes;
  static constexpr int kTileBytes = C::kChannels / kStripRows * kStripBytes;
  int strip, smem_offset;

  __device__ __forceinline__ PositionShare(const Shares& shares, int origin, int place) {
    const int strips_before = place * shares.rows / kStripRows;
    strip = origin / kStripRows + strips_before;
    smem_offset = strips_before * kStripBytes;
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

template <class C>
__device__ __forceinline__ void load_operands(const Cta<C>& cta) {
  using Hint = cute::TMA::CacheHintSm90;
  const Params& params = cta.params;
  Header<C>& header = cta.header();
  const dim3 cluster = cta.cluster, place = cta.place;
  const uint16_t same_tokens = params.same_tokens << cta.rank(place.x, 0, place.z);
  const uint16_t same_weights = (1 << cluster.x) - 1 << cta.rank(0, place.y, place.z);
  const Hint weight_hint = params.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;

  Cursor cursor{0, 1};
  bool started = false;
  for_each_tile(cta, [&](Position origin) {
    const Share<C::kTokens, kStep> tokens(params.token_shares, params.tokens, origin.token,
                                          cluster.y, place.y);
    const Share<C::kChannels, C::kWeightBytes> weights(params.weight_shares, params.weights,
                                                       origin.channel, cluster.x, place.x);
    const PositionShare<C> positions(params.weight_shares, origin.channel, place.x);
#pragma unroll 1
    for (int step = 0; step < cta.steps; ++step, cursor.advance(params.stages)) {
      // Anywhere before the loop, ptxas would put these waits ahead of all the arithmetic above.
      if (started) {
        header.empty[cursor.stage].wait(cursor.parity);
      } else {
        cta.wait_for_barriers();
        wait_for_predecessor();
        started = true;
      }
      if (cute::elect_one_sync()) {
        const int k = (cta.first_step + step) * C::kStepK;
        Barrier& full = header.full[cursor.stage];
        full.arrive_and_expect(C::kDepth * tokens.tile_bytes + weights.tile_bytes +
                               positions.kTileBytes);
        weights.load(cta.weight_tile(cursor.stage), C::kSparse ? k / 2 : k, full, cluster.x,
                     same_weights, weight_hint);
        if constexpr (C::kSparse) {
          positions.load(&params.positions, cta.position_tile(cursor.stage), k, full, cluster.x,
                         same_weights, weight_hint);
        }
#pragma unroll
        for (int part = 0; part < C::kDepth; ++part) {
          tokens.load(cta.token_tile(cursor.stage) + part * C::kTokens * kStep,
                      k + part * C::kStepK / C::kDepth, full, cluster.y, same_tokens,
                      Hint::EVICT_NORMAL);
        }
      }
    }
  });
  close_stages(cta, cursor);
}

}  // namespace qgemm::dense
