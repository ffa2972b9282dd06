// The warp that loads a dense product's operands.
#pragma once

#include "kernels/dense/params.h"
#include "kernels/tiled/loaders.cuh"

namespace qgemm::dense {

using namespace tiled;

// A block's part in loading one operand's tile of kRows rows, which `sharers` blocks use. Every
// block loads something, since its partners' progress must depend on its own.
template <int kRows>
struct Share {
  const CUtensorMap* map;
  int row, smem_offset;
  int tile_bytes;  // from all the sharers together

  __device__ __forceinline__ Share(const Shares& shares, const OperandMaps& maps, int origin,
                                   int sharers, int place) {
    const int whole = min(max(shares.whole - origin / kRows * sharers, 0), sharers);
    map = place < whole ? &maps.whole : &maps.edge;
    row = min(origin + place * shares.rows, shares.last_row);
    smem_offset = place * shares.rows * kStep;
    tile_bytes = (whole * shares.rows + (sharers - whole) * shares.edge_rows) * kStep;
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
    const Share<C::kTokens> tokens(params.token_shares, params.tokens, origin.token, cluster.y,
                                   place.y);
    const Share<C::kChannels> weights(params.weight_shares, params.weights, origin.channel,
                                      cluster.x, place.x);
    const int bytes = tokens.tile_bytes + weights.tile_bytes;
    // Nothing is negative, but ptxas would otherwise put these waits ahead of the arithmetic above.
    if (!started || (bytes | tokens.row | weights.row) < 0) {
      block.wait_for_barriers();
      wait_for_predecessor();
      started = true;
    }
    with_constant(cluster.x > 1, [&](auto shares_weights) {
      with_constant(cluster.y > 1, [&](auto shares_tokens) {
        fill_stages(block, cursor, bytes, [&](int stage, int k, Barrier& full) {
          load_box<decltype(shares_weights)::value>(
              weights.map, block.weight_tile(stage) + weights.smem_offset, k, weights.row, full,
              same_weights, weight_hint);
          load_box<decltype(shares_tokens)::value>(
              tokens.map, block.token_tile(stage) + tokens.smem_offset, k, tokens.row, full,
              same_tokens, Hint::EVICT_NORMAL);
        });
      });
    });
  });
  close_stages(block, cursor);
}

}  // namespace qgemm::dense
