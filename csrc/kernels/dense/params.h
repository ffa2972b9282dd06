// What the host hands to a dense kernel.
#pragma once

#include <cuda.h>

#include "kernels/gemm.h"
#include "plan/raster.h"

namespace qgemm::dense {

struct Params {
  CUtensorMap tokens, weights;  // a box is one block's share of a multicast tile
  Gemm gemm;
  Raster raster;
  int stages;
  int slice_steps, longer_slices;  // of K; the first few slices take one step more
  int token_share, weight_share;  // the rows of those boxes
  int warp_scratch_bytes;
  bool weights_read_once;
  bool aligned_output;
  int knobs;
};

}  // namespace qgemm::dense
