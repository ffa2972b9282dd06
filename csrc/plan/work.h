// How much a plan gives each CTA to do: what the cost model puts times on.
#pragma once

#include "plan/plan.h"

namespace qgemm {

// For a grouped GEMM, each is a mean.
struct Work {
  double waves, steps;      // of tiles, and of K in each
  double busy;              // CTAs, in a wave
  double tokens, channels;  // that a tile loads
  double width;             // that it multiplies
  double stage_bytes;       // that reach its SM in a step
  // The clusters that read the same weights, or the same tokens, at the same time.
  double weight_readers, token_readers;
  double dram_bytes;
};

Work work_of(const Plan& plan, const Problem& problem);

}  // namespace qgemm
