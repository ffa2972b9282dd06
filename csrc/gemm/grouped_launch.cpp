#include "gemm/grouped_launch.h"

#include "gemm/grouped_params.h"
#include "gemm/instances.h"
#include "gemm/launch.h"
#include "gemm/params.h"
#include "plan/catalogue.h"
#include "sm90/launch.h"
#include "sm90/tensor_map.h"

namespace qgemm::grouped {

Problem problem_of(const GroupedGemm& grouped) {
  Problem problem = qgemm::problem_of(grouped.gemm);
  problem.groups = grouped.groups;
  problem.expected_rows = grouped.expected_rows;
  return problem;
}

void launch(const GroupedGemm& grouped, const Plan& plan, int device, cudaStream_t stream) {
  const Gemm& gemm = grouped.gemm;
  const Tile& tile = kCatalogue[plan.kernel].tile;
  constexpr int64_t kLargestPitch = int64_t(1) << 38;  // of floats, for TMA
  Params params;
  tiled::fill_common(params, gemm, plan);
  params.bounds = grouped.bounds;
  params.problem_sizes = grouped.problem_sizes;
  params.groups = grouped.groups;
  params.channel_tiles = plan.raster.channel_tiles();
  params.all_steps = divide_up(gemm.k, kStep);
  params.clears_rest = grouped.clears_rest;
  params.sources = grouped.sources;
  params.stage_arrivals = 1 + (grouped.sources ? 32 * gathering_warps(tile.promoted) : 0);
  params.gated = grouped.gated;
  params.scales_stride = grouped.scales_stride;
  params.bias_bytes = grouped.bias_stride * bytes_of(gemm.bias_type);
  params.weights = (grouped.gated ? describe_zipped_stack : describe_stack)(
      gemm.b.data, grouped.groups, grouped.weights_stride, {gemm.n, gemm.k}, gemm.b.pitch,
      {tile.channels(), kStep});
  for (int i = 0; i < tile.tokens() / tile.granule(); ++i) {
    const Box share{(i + 1) * tile.granule() / plan.cluster_channels, kStep};
    params.tokens[i] = describe_matrix(gemm.a.data, 1, {gemm.m, gemm.k}, gemm.a.pitch, share);
  }
  const BlockScales& scales = gemm.token_blocks;
  params.scales_in_quads = scales.data && !tile.swapped && scales.k_stride == 1 &&
                           scales.stride % 4 == 0 && scales.stride >= params.all_steps &&
                           scales.stride < kLargestPitch &&
                           reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
  if (params.scales_in_quads) {
    params.scale_rows =
        describe_floats(scales.data, {gemm.m, params.all_steps}, scales.stride, {tile.tokens(), 4});
  }

  const dim3 cluster(1, plan.cluster_channels), grid(plan.clusters, cluster.y);
  const int smem_bytes = tile.smem_bytes(plan.stages, 1) + table_bytes(grouped.groups);
  launch_dependent(ready_kernel(plan.kernel, device),
                   {grid, dim3(tile.threads()), stream, cluster, smem_bytes}, &params);
}

}  // namespace qgemm::grouped
