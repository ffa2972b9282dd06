#pragma once

#include <cuda_runtime_api.h>

#include "cutlass/ptr_array/table.h"

namespace qgemm::ptr_array {

constexpr int cluster_of(int tile_tokens) { return tile_tokens > 64 ? 2 : 1; }

struct Grid {
  int clusters;
  bool tokens_first;  // whether a group's consecutive tiles share weights, rather than tokens
};

// The kernel before this one on `stream` may still be writing `table`.
template <Operands kOperands, int kTokens>
void launch_tile(const Table& table, Grid grid, cudaStream_t stream);

}  // namespace qgemm::ptr_array
