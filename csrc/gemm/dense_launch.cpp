#include "gemm/dense_launch.h"

#include <algorithm>

#include "gemm/dense_params.h"
#include "gemm/instances.h"
#include "gemm/params.h"
#include "plan/catalogue.h"
#include "sm90/launch.h"
#include "sm90/tensor_map.h"

namespace qgemm::dense {
namespace {

// `share` counts its columns in bytes.
Shares describe_operand(Rows<const void> codes, int code_bytes, Box shape, Box share,
                        OperandMaps& maps) {
  const int edge_rows = std::max(1, shape.rows % share.rows), columns = share.columns / code_bytes;
  maps.whole = describe_matrix(codes.data, code_bytes, shape, codes.pitch, {share.rows, columns});
  maps.edge = describe_matrix(codes.data, code_bytes, shape, codes.pitch, {edge_rows, columns});
  return {share.rows, shape.rows / share.rows, edge_rows, shape.rows - edge_rows};
}

// Fills in what the two families' `params` have in common.
void fill_and_launch(Params& params, const Gemm& gemm, const Plan& plan, int device,
                     cudaStream_t stream) {
  const Kernel& kernel = kCatalogue[plan.kernel];
  const Tile& tile = kernel.tile;
  const int steps = divide_up(gemm.k, kernel.step()), code_bytes = bytes_of(gemm.operands);
  params.token_shares =
      describe_operand(gemm.a, code_bytes, {gemm.m, gemm.k},
                       {tile.tokens() / plan.cluster_channels, kStep}, params.tokens);
  params.weight_shares = describe_operand(
      gemm.b, code_bytes, {gemm.n, tile.sparse ? gemm.k / 2 : gemm.k},
      {tile.channels() / plan.cluster_tokens, tile.weight_bytes()}, params.weights);
  tiled::fill_common(params, gemm, plan);
  const BlockScales& scales = gemm.token_blocks;
  // A ragged last quad would be read whole, past the end of the last column.
  params.scales_in_quads = scales.stride == 1 && (gemm.m | scales.k_stride) % 4 == 0 &&
                           reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
  params.raster = plan.raster;
  params.split_steps = steps / plan.split;
  params.longer_splits = steps % plan.split;
  params.same_tokens = 0;
  for (int y = 0; y < plan.cluster_channels; ++y)
    params.same_tokens |= 1 << y * plan.cluster_tokens;
  params.weights_read_once = plan.raster.token_tiles() == 1;

  const dim3 cluster(plan.cluster_tokens, plan.cluster_channels, plan.split);
  const dim3 grid(plan.clusters * cluster.x, cluster.y, cluster.z);
  const int smem_bytes = tile.smem_bytes(plan.stages, plan.split);
  launch_dependent(ready_kernel(plan.kernel, device),
                   {grid, dim3(tile.threads()), stream, cluster, smem_bytes}, &params);
}

}  // namespace

void launch(const Gemm& gemm, const Plan& plan, int device, cudaStream_t stream) {
  Params params;
  fill_and_launch(params, gemm, plan, device, stream);
}

void launch(const SparseGemm& sparse, const Plan& plan, int device, cudaStream_t stream) {
  const Kernel& kernel = kCatalogue[plan.kernel];
  const Box share{kernel.tile.channels() / plan.cluster_tokens / kStripRows, kernel.step() / kSpan};
  Params params;
  params.positions =
      describe_positions(sparse.positions, sparse.rows() / kStripRows, sparse.spans(), share);
  fill_and_launch(params, sparse.gemm, plan, device, stream);
}

}  // namespace qgemm::dense
