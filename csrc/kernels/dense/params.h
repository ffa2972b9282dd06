// What the host hands to a dense kernel.
#pragma once

#include <cuda.h>

#include "kernels/gemm.h"
#include "plan/raster.h"

namespace qgemm::dense {

// What a block needs for its first load comes first, in few lines of the constant cache.
struct Params {
  Raster raster;
  int stages;
  int slice_steps, longer_slices;  // of K; the first few slices take one step more
  int token_share, weight_share;   // the rows of a multicast tile that one block loads
  int same_tokens;                 // a bit for each block of a cluster that has block 0's tokens
  bool weights_read_once;
  bool aligned_output;  // and 16-bit
  int warp_scratch_bytes;
  Gemm gemm;
  CUtensorMap tokens, weights;
  CUtensorMap chunks;  // of the output, for a promoted kernel if it is aligned
};

}  // namespace qgemm::dense
