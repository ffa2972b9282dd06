// The warp that loads a dense or a sparse product's operands.
#pragma once

#include "kernels/dense/params.h"
#include "kernels/tiled/loaders.cuh"

namespace qgemm::dense {

using namespace tiled;

// A block's part in loading one operand's tile of kRows rows, which `sharers` blocks use. Every
// block loads something, since its partners' progress must depend on its own.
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

  template <bool kShared>
  __device__ __forceinline__ void load(const CUtensorMap* map, uint8_t* tile, unsigned k,
                                       Barrier& full, uint16_t blocks,
                                       cute::TMA::CacheHintSm90 hint) const {
    if constexpr (kShared) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, &full.state, blocks, uint64_t(hint),
                                             tile + smem_offset, 0, k / kSpan, strip);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(map, &full.state, uint64_t(hint), tile + smem_offset, 0,
                                   k / kSpan, strip);
    }
  }
};

template <class C>
__device__ __forceinline__ void load_operands(const Block<C>& block) {
  using Hint = cute::TMA::CacheHintSm90;
  const Params& params = block.params;
  const dim3 cluster = block.cluster, place = block.place;
  const uint16_t same_tokens = params.same_tokens << block.rank(place.x, 0, place.z);
  const uint16_t same_weights = (1 << cluster.x) - 1 << block.rank(0, place.y, place.z);
  const Hint weight_hint = params.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;

  Cursor cursor{0, 1};
  bool started = false;
  for_each_tile(block, [&](Position origin) {
    const Share<C::kTokens, kStep> tokens(params.token_shares, params.tokens, origin.token,
                                          cluster.y, place.y);
    const Share<C::kChannels, C::kWeightBytes> weights(params.weight_shares, params.weights,
                                                       origin.channel, cluster.x, place.x);
    const PositionShare<C> positions(params.weight_shares, origin.channel, place.x);
    const int bytes = C::kDepth * tokens.tile_bytes + weights.tile_bytes + positions.kTileBytes;
    with_constant(cluster.x > 1, [&](auto shares_weights) {
      with_constant(cluster.y > 1, [&](auto shares_tokens) {
        // Nothing is negative, but ptxas would otherwise put these waits ahead of the arithmetic
        // above.
        if (!started || (bytes | tokens.row | weights.row) < 0) {
          block.wait_for_barriers();
          wait_for_predecessor();
          started = true;
        }
        fill_stages(block, cursor, bytes, [&](int stage, int k, Barrier& full) {
          constexpr bool kSharesWeights = decltype(shares_weights)::value;
          load_box<kSharesWeights>(weights.map, block.weight_tile(stage) + weights.smem_offset,
                                   C::kSparse ? k >> 1 : k, weights.row, full, same_weights,
                                   weight_hint);
          if constexpr (C::kSparse) {
            positions.template load<kSharesWeights>(&params.positions, block.position_tile(stage),
                                                    k, full, same_weights, weight_hint);
          }
#pragma unroll
          for (int part = 0; part < C::kDepth; ++part) {
            uint8_t* const tile = block.token_tile(stage) + part * C::kTokens * kStep;
            load_box<decltype(shares_tokens)::value>(tokens.map, tile + tokens.smem_offset,
                                                     k + part * C::kStepK / C::kDepth, tokens.row,
                                                     full, same_tokens, Hint::EVICT_NORMAL);
          }
        });
      });
    });
  });
  close_stages(block, cursor);
}

}  // namespace qgemm::dense
