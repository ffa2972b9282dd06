// The order in which clusters take the output's patches. A patch is one tile for each block of a
// cluster's token-by-channel plane.
#pragma once

#include "plan/portable.h"

namespace qgemm {

struct Position {
  int token, channel;
};

// Tokens are cut into bands. A band is swept across all channels, tokens first, so that its
// activations stay in L2 and neighbouring clusters read the same weights at the same time. Every
// other band runs backwards, and starts on the weights that the one before has just read.
struct Raster {
  int token_patches, channel_patches, band;

  QGEMM_PORTABLE constexpr int patches() const { return token_patches * channel_patches; }

  QGEMM_PORTABLE constexpr Position at(int index) const {
    const int turn = index / (band * channel_patches), inside = index % (band * channel_patches);
    const int left = token_patches - turn * band, height = left < band ? left : band;
    const int channel = inside / height;
    return {turn * band + inside % height, turn % 2 ? channel_patches - 1 - channel : channel};
  }
};

}  // namespace qgemm
