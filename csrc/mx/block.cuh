// What all the warps of a block agree on: its shared memory, and its share of the product.
#pragma once

#include "mx/params.h"
#include "sm90/pipeline.cuh"

namespace qgemm::mx {

template <Element kElementOf, int kIndex>
struct Config {
  static constexpr Element kElement = kElementOf;
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr int kTokens = kTile.tokens, kRows = kTile.rows(), kWarps = kTile.warps();
  static constexpr int kThreads = kTile.threads(), kBlocks = kTile.most_blocks();
  static constexpr int kRegisters = kTile.registers();
  static constexpr int kPartBytes = kTile.part_bytes();
  static constexpr int kValues = step_values(kElement), kPanels = kValues / kPanel;
  static constexpr int kWeightBytes = kRows * kStep, kPanelBytes = kTokens * kStep;
  static constexpr int kTileBytes = kWeightBytes + kPanels * kPanelBytes;
};

struct Header {
  Barrier full[kMostStages], empty[kMostStages], landed[kMostStages], parts;
};
static_assert(sizeof(Header) <= kHeaderBytes);

// Shared memory is the header, two batches of scales, each stage's weights and tokens, and the
// inbox.
template <class C>
struct Memory {
  uint8_t* base;
  int stages;

  __device__ uint8_t* weights(int stage) const {
    return scales() + 2 * C::kRows * kWindow + stage * C::kTileBytes;
  }
  __device__ uint8_t* tokens(int stage) const { return weights(stage) + C::kWeightBytes; }
  __device__ Header& header() const { return *reinterpret_cast<Header*>(base); }
  __device__ uint8_t* scales() const { return base + kHeaderBytes; }
  __device__ uint8_t* inbox() const { return weights(stages); }
};

template <class C>
struct Work {
  int slice, first_step, steps;
  int channel;                     // the tile's first
  int upper;                       // the row of weights where the tile's second half starts
  int token_tile;                  // among those of all groups
  int group, first_token, tokens;  // as rows, of which a halved token has two

  __device__ explicit Work(const Params& params) {
    const Product& product = params.product;
    const int tile = blockIdx.x / params.split, all_steps = divide_up(product.k, C::kValues);
    slice = blockIdx.x - tile * params.split;
    // Neighbours share their weights, unless groups leave the last tiles of tokens unused.
    const int inner = product.ends ? params.channel_tiles : params.token_tiles;
    const int slow = tile / inner, fast = tile - slow * inner;
    token_tile = product.ends ? slow : fast;
    channel = (product.ends ? fast : slow) * (C::kRows >> product.gated);
    upper = channel + (product.gated ? product.n : C::kRows / 2);
    first_step = all_steps * slice / params.split;
    steps = channel < product.n ? all_steps * (slice + 1) / params.split - first_step : 0;
    group = 0;
    first_token = token_tile * C::kTokens;
    tokens = min(C::kTokens, product.rows() - first_token);
  }

  // A whole warp finds the tile's group. A tile past the last group's gets no tokens.
  __device__ void find_group(const Product& product) {
    const int lane = threadIdx.x % 32;
    int tiles_before = 0;
    tokens = 0;
#pragma unroll 1
    for (int first = 0; first < product.groups; first += 32) {
      const int own = first + lane, last = product.groups - 1;
      const int start = own ? __ldcg(product.ends + min(own - 1, last)) << product.halved : 0;
      const int end = __ldcg(product.ends + min(own, last)) << product.halved;
      const int tiles = (end - start + C::kTokens - 1) / C::kTokens;
      int through = tiles;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int other = __shfl_up_sync(~0u, through, step);
        if (lane >= step) through += other;
      }
      through += tiles_before;
      if (const uint32_t past = __ballot_sync(~0u, through > token_tile)) {
        const int owner = __ffs(past) - 1;
        group = first + owner;
        first_token = __shfl_sync(~0u, start + (token_tile - through + tiles) * C::kTokens, owner);
        tokens = min(C::kTokens, __shfl_sync(~0u, end, owner) - first_token);
        return;
      }
      tiles_before = __shfl_sync(~0u, through, 31);
    }
  }

  // The scales of the tile's `row`. A row past the edge has those of the last one.
  __device__ const uint8_t* scales_of(const Product& product, int row) const {
    const int line = row < C::kRows / 2 ? channel + row : upper + row - C::kRows / 2;
    const Coded& weights = product.weights;
    return weights.scales.data + group * weights.scales_stride +
           min(line, (product.n << product.gated) - 1) * weights.scales.pitch;
  }
};

// The two rows of the tile that a consumer thread multiplies: adjacent channels, or one channel's
// gate and up. Neighbouring quads' rows are 4 apart, so that their chunks lie in different banks.
template <class C>
__device__ __forceinline__ int2 rows_of_thread(bool gated) {
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  const int row = gated ? 8 * warp + quad / 2 + quad % 2 * 4
                        : 16 * warp + quad / 4 * 8 + quad % 2 * 4 + (quad & 2);
  return {row, row + (gated ? C::kRows / 2 : 1)};
}

}  // namespace qgemm::mx
