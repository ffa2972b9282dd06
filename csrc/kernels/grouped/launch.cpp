#include "kernels/grouped/launch.h"

#include "kernels/common/launch.h"
#include "kernels/common/tensor_map.h"
#include "kernels/grouped/params.h"
#include "kernels/instances.h"
#include "kernels/scaled_mm.h"
#include "kernels/tiled/params.h"
#include "plan/catalogue.h"

namespace qgemm::grouped {

Problem problem_of(const GroupedGemm& product) {
  Problem problem = qgemm::problem_of(product.gemm);
  problem.groups = product.groups;
  problem.expected_rows = product.expected_rows;
  return problem;
}

void launch(const GroupedGemm& product, const Plan& plan, int device, cudaStream_t stream) {
  const Gemm& gemm = product.gemm;
  const Tile& tile = kCatalogue[plan.kernel].tile;
  constexpr int64_t kLargestPitch = int64_t(1) << 38;  // of floats, for TMA
  Params params;
  tiled::fill_common(params, gemm, plan);
  params.bounds = product.bounds;
  params.problem_sizes = product.problem_sizes;
  params.groups = product.groups;
  params.channel_patches = plan.raster.channel_patches();
  params.all_steps = divide_up(gemm.k, kStep);
  params.clears_rest = product.clears_rest;
  params.sources = product.sources;
  params.stage_arrivals = 1 + (product.sources ? 32 * gathering_warps(tile.promoted) : 0);
  params.gated = product.gated;
  params.scales_stride = product.scales_stride;
  params.bias_bytes = product.bias_stride * bytes_of(gemm.bias_type);
  params.weights = (product.gated ? describe_zipped_stack : describe_stack)(
      gemm.b.data, product.groups, product.weights_stride, {gemm.n, gemm.k}, gemm.b.pitch,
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
  const int smem_bytes = tile.smem_bytes(plan.stages, 1) + table_bytes(product.groups);
  launch_dependent(ready_kernel(plan.kernel, device),
                   {grid, dim3(tile.threads()), stream, cluster, smem_bytes}, &params);
}

}  // namespace qgemm::grouped
