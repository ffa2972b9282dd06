// The shape of one block's work on MX weights, and the shared memory that it takes.
#pragma once

#include "plan/tile.h"

namespace qgemm::mx {

enum class Element { kE2M1, kE4M3, kE5M2 };
constexpr const char* kElementNames[] = {"e2m1", "e4m3", "e5m2"};

constexpr int kBlock = 32;                      // values that share a scale
constexpr int kPanel = 64;                      // values of K in one swizzled row of tokens
constexpr int kBatchScales = 32;                // of a row, that are copied at a time
constexpr int kChunk = 16;                      // bytes of them in one copy
constexpr int kWindow = kBatchScales + kChunk;  // the aligned bytes that hold them
constexpr int kHeaderBytes = kSmemAlignment;    // the barriers
constexpr int kLoaderRegisters = 48;

// The values of K in one step, which is kStep bytes of each row of weights.
QGEMM_PORTABLE constexpr int step_values(Element element) {
  return element == Element::kE2M1 ? 2 * kStep : kStep;
}

// `groups` warpgroups each multiply 64 rows of weights by all the `tokens`.
struct Tile {
  int tokens, groups;

  constexpr int rows() const { return kMmaRows * groups; }
  constexpr int warps() const { return 4 * groups; }
  constexpr int threads() const { return 128 * (groups + 1); }
  constexpr int most_blocks() const { return tokens > 32 || groups > 2 ? 1 : groups == 2 ? 2 : 3; }
  // A consumer thread's, once the loaders have given up theirs.
  constexpr int registers() const {
    const int at_launch = 65536 / (most_blocks() * threads()) / 8 * 8;
    return (at_launch * (groups + 1) - kLoaderRegisters) / groups / 8 * 8;
  }
  // Where a tile may be part empty, its tokens are loaded in granules, and only those that it has.
  constexpr int granule() const { return std::max(8, tokens / 4); }

  constexpr int stage_bytes(Element element) const {
    return rows() * kStep + 2 * tokens * step_values(element);
  }
  constexpr int part_bytes() const { return 4 * kStripRows * tokens; }  // a warp's sums
  // Where the slices of K meet. A block that has all of K puts its sums over the
  // stages.
  constexpr int inbox_bytes(int split) const {
    return split > 1 ? round_up(warps(), split) * part_bytes() : 0;
  }
  constexpr int smem_bytes(Element element, int stages, int split) const {
    return stages * stage_bytes(element) + kHeaderBytes + 2 * rows() * kWindow + inbox_bytes(split);
  }
};

constexpr Tile kTiles[] = {{8, 1},  {16, 1}, {32, 1}, {8, 2},  {16, 2},
                           {32, 2}, {64, 2}, {32, 4}, {64, 4}, {128, 3}};
constexpr int kTileCount = sizeof(kTiles) / sizeof(Tile);

}  // namespace qgemm::mx
