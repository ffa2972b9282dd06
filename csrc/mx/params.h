#pragma once

#include <cuda.h>

#include "mx/product.h"

namespace qgemm::mx {

struct Params {
  CUtensorMap weights;  // a box is half a tile's rows
  CUtensorMap tokens;   // a box is one panel of `box_tokens` rows
  Product product;
  int box_tokens;
  int token_tiles, channel_tiles;
  int split, stages;
  bool weights_read_once;
  bool paired_output;  // two adjacent channels may be stored as one
  ScaleBytes scales;
};

// The kernel for kTiles[tile]. Each element's kernels compile in a unit of their own.
template <Element kElement>
const void* kernel_for(int tile);

}  // namespace qgemm::mx
