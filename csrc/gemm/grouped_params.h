// What the host hands to a grouped kernel.
#pragma once

#include <cuda.h>

#include "gemm/gemm.h"
#include "plan/tile.h"

namespace qgemm::grouped {

// The loaders' warps that are free to gather tokens.
QGEMM_PORTABLE constexpr int gathering_warps(bool promoted) { return promoted ? 1 : 2; }

struct Params {
  Indices bounds;
  const int32_t* problem_sizes;
  int groups, channel_tiles;
  int stages, all_steps;
  int stage_arrivals;
  const int* sources;
  bool clears_rest, gated;
  bool aligned_output;   // and 16-bit
  bool scales_in_quads;  // `scale_rows` describes the tokens' block scales
  int warp_scratch_bytes;
  Gemm gemm;
  int64_t scales_stride, bias_bytes;  // from one group to the next
  CUtensorMap weights;
  CUtensorMap tokens[kMostGranules];  // a CTA's share of one granule, of two, and so on
  CUtensorMap chunks;                 // of the output, for a promoted kernel if it is aligned
  CUtensorMap scale_rows;

  // K is never split.
  QGEMM_PORTABLE int first_step(int) const { return 0; }
  QGEMM_PORTABLE int steps(int) const { return all_steps; }
};

}  // namespace qgemm::grouped
