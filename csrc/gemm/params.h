// The members that every family's Params has. Each orders them for its own first load.
#pragma once

#include "gemm/gemm.h"
#include "plan/catalogue.h"
#include "plan/plan.h"
#include "sm90/tensor_map.h"

namespace qgemm::tiled {

template <class Params>
void fill_common(Params& params, const Gemm& gemm, const Plan& plan) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  params.gemm = gemm;
  params.stages = plan.stages;
  params.warp_scratch_bytes = tile.warp_scratch_bytes(plan.split);
  params.aligned_output = gemm.aligned_output() && gemm.output != Float::kFP32;
  if (tile.promoted && params.aligned_output) {
    const Box chunk =
        tile.swapped ? Box{kChunkColumns, kStripRows} : Box{kStripRows, kChunkColumns};
    params.chunks = describe_matrix(gemm.out.data, 2, {gemm.m, gemm.n}, gemm.out.pitch, chunk);
  }
}

}  // namespace qgemm::tiled
