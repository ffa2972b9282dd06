// The order in which clusters take the output's cluster tiles. A cluster tile is one tile for each
// CTA of a cluster's token-by-channel plane.
#pragma once

#include <cstdint>

#include "plan/portable.h"

namespace qgemm {

struct Position {
  int token, channel;
};

// Divides any int that is not negative by a multiplication. A GPU's own division takes hundreds of
// cycles, and these stand between a CTA's start and its first load.
class Divisor {
 public:
  constexpr explicit Divisor(int value = 1) : value_(value) {
    while (int64_t(1) << (shift_ - 31) < value) ++shift_;
    multiplier_ = uint32_t(divide_up<uint64_t>(uint64_t(1) << shift_, value));
  }

  QGEMM_PORTABLE constexpr int value() const { return value_; }
  QGEMM_PORTABLE constexpr int divide(int number) const {
    return int(uint64_t(uint32_t(number)) * multiplier_ >> shift_);
  }

 private:
  int value_, shift_ = 31;
  uint32_t multiplier_ = 0;
};

// Tokens are cut into bands. A band is swept across all channels, tokens first, so that its
// activations stay in L2 and neighbouring clusters read the same weights at the same time. Every
// other band runs backwards, and starts on the weights that the one before has just read.
class Raster {
 public:
  constexpr Raster(int token_tiles = 1, int channel_tiles = 1, int band = 1)
      : token_tiles_(token_tiles),
        channel_tiles_(channel_tiles),
        whole_bands_(token_tiles / band),
        band_tiles_(band * channel_tiles),
        band_(band),
        last_band_(token_tiles % band ? token_tiles % band : band) {}

  constexpr int token_tiles() const { return token_tiles_; }
  constexpr int channel_tiles() const { return channel_tiles_; }
  constexpr int band() const { return band_.value(); }
  QGEMM_PORTABLE constexpr int cluster_tiles() const { return token_tiles_ * channel_tiles_; }

  QGEMM_PORTABLE constexpr Position at(int index) const {
    const int turn = band_tiles_.divide(index), inside = index - turn * band_tiles_.value();
    const Divisor height = turn < whole_bands_ ? band_ : last_band_;
    const int channel = height.divide(inside), token = inside - channel * height.value();
    return {turn * band_.value() + token, turn & 1 ? channel_tiles_ - 1 - channel : channel};
  }

 private:
  int token_tiles_, channel_tiles_, whole_bands_;
  Divisor band_tiles_, band_, last_band_;
};

}  // namespace qgemm
