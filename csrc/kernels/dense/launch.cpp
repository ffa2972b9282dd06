#include "kernels/dense/launch.h"

#include <algorithm>

#include "kernels/common/launch.h"
#include "kernels/common/tensor_map.h"
#include "kernels/dense/params.h"
#include "kernels/instances.h"
#include "kernels/tiled/params.h"
#include "plan/catalogue.h"

namespace qgemm::dense {
namespace {

Shares describe_operand(Rows<const void> codes, Box shape, int share_rows, OperandMaps& maps) {
  const int edge_rows = std::max(1, shape.rows % share_rows);
  maps.whole = describe_matrix(codes.data, 1, shape, codes.pitch, {share_rows, kStep});
  maps.edge = describe_matrix(codes.data, 1, shape, codes.pitch, {edge_rows, kStep});
  return {share_rows, shape.rows / share_rows, edge_rows, shape.rows - edge_rows};
}

}  // namespace

void launch(const Gemm& gemm, const Plan& plan, int device, cudaStream_t stream) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  const int steps = divide_up(gemm.k, kStep);
  Params params;
  params.token_shares = describe_operand(gemm.a, {gemm.m, gemm.k},
                                         tile.tokens() / plan.cluster_channels, params.tokens);
  params.weight_shares = describe_operand(gemm.b, {gemm.n, gemm.k},
                                          tile.channels() / plan.cluster_tokens, params.weights);
  tiled::fill_common(params, gemm, plan);
  const BlockScales& scales = gemm.token_blocks;
  // A ragged last quad would be read whole, past the end of the last column.
  params.scales_in_quads = scales.stride == 1 && (gemm.m | scales.k_stride) % 4 == 0 &&
                           reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
  params.raster = plan.raster;
  params.slice_steps = steps / plan.split;
  params.longer_slices = steps % plan.split;
  params.same_tokens = 0;
  for (int y = 0; y < plan.cluster_channels; ++y)
    params.same_tokens |= 1 << y * plan.cluster_tokens;
  params.weights_read_once = plan.raster.token_patches() == 1;

  const dim3 cluster(plan.cluster_tokens, plan.cluster_channels, plan.split);
  const dim3 grid(plan.clusters * cluster.x, cluster.y, cluster.z);
  const int smem_bytes = tile.smem_bytes(plan.stages, plan.split);
  launch_dependent(ready_kernel(plan.kernel, device),
                   {grid, dim3(tile.threads()), stream, cluster, smem_bytes}, &params);
}

}  // namespace qgemm::dense
