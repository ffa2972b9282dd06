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
// tiles is swept across all channels, tokens first, and every other band runs backwards.
template <int kTokens, int kGranule>
QGEMM_PORTABLE WorkTile work_tile_at(unsigned rows, unsigned channel_tiles, unsigned index) {
  if (rows <= kTokens) return {0, int(rows), int(index)};
  constexpr unsigned kBand = kBandTokens / kTokens;
  const unsigned tiles = divide_up<unsigned>(rows, kTokens);
  // Each band reads all the weights, so less than half a band joins the one before.
  const unsigned last = tiles < kBand ? 0 : (tiles - kBand / 2) / kBand;
  const unsigned reached = index / channel_tiles / kBand, band = reached < last ? reached : last;
  const unsigned top = band * kBand, height = band < last ? kBand : tiles - top;
  const unsigned inside = index - top * channel_tiles, tile = top + inside % height;

  const unsigned granules = divide_up<unsigned>(rows, kGranule);
  const unsigned each = granules / tiles, taller = granules % tiles;
  const unsigned first = (tile * each + (tile < taller ? tile : taller)) * kGranule;
  const unsigned end = first + (each + (tile < taller)) * kGranule;
  const unsigned channel = band & 1 ? channel_tiles - 1 - inside / height : inside / height;
  return {int(first), int(end < rows ? end : rows), int(channel)};
}

}  // namespace qgemm
