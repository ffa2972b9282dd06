// CUTLASS's ptr-array grouped GEMM, for problems that lie anywhere, each with its own sizes and
// strides. They are E4M3 or INT8, and their epilogues have at most vectors of scales and a bias.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "gemm/gemm.h"

namespace qgemm::ptr_array {

constexpr int kBestTile = 0;  // or one of kTileTokens, for tests

// For that many GEMMs or groups. The workspace needs no alignment and no initial value.
int64_t workspace_bytes(int64_t count);

// The GEMMs have one type of operands, and any of their sizes may be 0.
void launch(const std::vector<Gemm>& gemms, void* workspace, cudaStream_t stream,
            int tile = kBestTile);

enum class Taken {
  kAll,
  kStrided,  // those whose RowStrides do not match, which the grouped kernels leave out
};

void launch(const GroupedGemm& grouped, Taken taken, void* workspace, cudaStream_t stream,
            int tile = kBestTile);

}  // namespace qgemm::ptr_array
