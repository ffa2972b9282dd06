// A weight's gradient, as raw pointers: each group's a @ b.T over its own tokens, which lie along
// K.
#pragma once

#include <cuda_runtime_api.h>

#include "wgrad/token_groups.h"

namespace qgemm {

struct Wgrad {
  // E4M3 codes. Both operands have a scale for each row and block, with `stride` 1, and each
  // block's start on 16 bytes, as do the rows of the output. That has n a multiple of 8.
  Gemm gemm;
  TokenGroups groups;
  int64_t out_stride;  // from one group's matrix to the next
  bool accumulates;    // into what the output holds
};

void launch(const Wgrad& wgrad, cudaStream_t stream);

}  // namespace qgemm
