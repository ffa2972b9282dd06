// How one group's tokens are divided into tiles, and the order of its cluster tiles.
#pragma once

#include "plan/portable.h"
#include "plan/tile.h"

namespace qgemm {

// Tokens count from the group's first.
struct WorkTile {
  int first_token, end_token, channel_tile;
};

// Cluster tile `index` of a group of `rows` tokens. Its tiles get whole granules, as evenly as can
// be, so one token more than a tile holds makes two tiles of half the size. As in Raster, a band of
// tiles is swept across all channels, tokens first.
template <int kTokens, int kGranule>
QGEMM_PORTABLE WorkTile work_tile_at(unsigned rows, unsigned channel_tiles, unsigned index) {
  if (rows <= kTokens) return {0, int(rows), int(index)};
  constexpr unsigned kBand = kBandTokens / kTokens;
  const unsigned tiles = divide_up<unsigned>(rows, kTokens);
  const unsigned top = index / channel_tiles / kBand * kBand;
  const unsigned height = tiles - top < kBand ? tiles - top : kBand;
  const unsigned inside = index - top * channel_tiles, tile = top + inside % height;

  const unsigned granules = divide_up<unsigned>(rows, kGranule);
  const unsigned each = granules / tiles, taller = granules % tiles;
  const unsigned first = (tile * each + (tile < taller ? tile : taller)) * kGranule;
  const unsigned end = first + (each + (tile < taller)) * kGranule;
  return {int(first), int(end < rows ? end : rows), int(inside / height)};
}

}  // namespace qgemm
