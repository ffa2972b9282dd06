// What the host hands to a dense or a sparse kernel.
#pragma once

#include <cuda.h>

#include "gemm/gemm.h"
#include "plan/raster.h"

namespace qgemm::dense {

// An operand's rows are cut into shares. Each CTA that uses a tile loads one share of it for all.
// TMA is several times slower at filling rows past the matrix's edge than at loading real ones, so
// a share that does not fit uses a shorter box, and leaves stale rows whose results nobody writes.
struct Shares {
  int rows;       // in a whole share
  int whole;      // how many fit in the matrix
  int edge_rows;  // what is left after those, or 1 if nothing is
  int last_row;   // where a box of that height may start at the latest
};

struct OperandMaps {
  CUtensorMap whole, edge;
};

// What a CTA needs for its first load comes first, in few lines of the constant cache.
struct Params {
  Raster raster;
  int stages;
  int split_steps, longer_splits;  // of K; the first few splits take one step more
  Shares token_shares, weight_shares;
  int same_tokens;  // a bit for each CTA of a cluster that has CTA 0's tokens
  bool weights_read_once;
  bool aligned_output;   // and 16-bit
  bool scales_in_quads;  // tokens' block scales can be read 16 bytes at a time
  int warp_scratch_bytes;
  Gemm gemm;
  OperandMaps tokens, weights;
  union {
    CUtensorMap chunks;     // of the output, for a promoted kernel if it is aligned
    CUtensorMap positions;  // of the weights, for a sparse kernel
  };

  QGEMM_PORTABLE int first_step(int split_index) const {
    return split_index * split_steps + (split_index < longer_splits ? split_index : longer_splits);
  }
  QGEMM_PORTABLE int steps(int split_index) const {
    return split_steps + (split_index < longer_splits);
  }
};

}  // namespace qgemm::dense
