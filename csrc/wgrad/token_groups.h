// Groups of tokens that lie along K, as training's operands have them.
#pragma once

#include "gemm/gemm.h"

namespace qgemm {

// No block of kStep tokens mixes two groups, so group g starts at block `start / kStep + g`.
struct TokenGroups {
  Indices ends;  // each counts as between the one before and `tokens`; absent for one group of all
  int count, tokens;

  QGEMM_PORTABLE int blocks() const {
    return ends.data ? tokens / kStep + count : divide_up(tokens, kStep);
  }
  // What a GroupStarts takes of shared memory.
  int table_bytes() const { return (32 + count + 1) * sizeof(int); }
};

}  // namespace qgemm
