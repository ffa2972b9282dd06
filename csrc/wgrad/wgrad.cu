// Builds the weight gradient's kernels from their parts, and launches them.
#include <cstdio>   // TRIAL
#include <cstdlib>  // TRIAL

#include "gemm/kernel.cuh"
#include "sm90/device.h"
#include "wgrad/epilogue.cuh"
#include "wgrad/mainloop.cuh"
#include "wgrad/scheduler.cuh"
#include "wgrad/wgrad.h"

namespace qgemm {
namespace wgrad_tiles {

struct WgradTile : Tile {
  int chunk_slots;

  constexpr int chunk_columns() const { return std::gcd(width, kChunkColumns); }
  constexpr int warp_scratch_bytes() const {
    return chunk_slots * kStripRows * chunk_columns() * 2;
  }
  // Each stage's scales and barriers.
  constexpr int header_bytes() const {
    return round_up(most_stages() * (4 * (tokens() + channels()) + 16) + 128, kSmemAlignment);
  }
};

constexpr KernelSpec spec_of(int warpgroups, int mma_tiles, int width) {
  return {Family::kDense, Operands::kE4M3, {false, warpgroups, mma_tiles, width, true}};
}

// TRIAL: all but one or two go.
inline constexpr KernelSpec kSpecs[] = {spec_of(2, 1, 128), spec_of(2, 1, 128), spec_of(2, 2, 128),
                                        spec_of(2, 2, 96),  spec_of(3, 1, 128), spec_of(2, 1, 160),
                                        spec_of(2, 2, 128), spec_of(2, 1, 128), spec_of(2, 2, 128),
                                        spec_of(2, 2, 96)};
constexpr int kSlots[] = {2, 2, 1, 3, 2, 5, 4, 2, 1, 3};             // TRIAL
constexpr int kEarlyPairs[] = {16, 16, 6, 12, 2, 20, 6, 16, 6, 12};  // TRIAL
constexpr int kFactorPairs[] = {16, 0, 0, 6, 0, 0, 0, 0, 0, 0};      // TRIAL

template <int kIndex>
struct WgradShape : TileShape<kIndex, kSpecs> {
  static constexpr WgradTile kTile{kSpecs[kIndex].tile, kSlots[kIndex]};
  static constexpr bool kScalar = kIndex >= 7;  // TRIAL
  static constexpr bool kExtended = true;       // so that its epilogue is told of each tile
  static constexpr int kEarlyPairs = wgrad_tiles::kEarlyPairs[kIndex],
                       kFactorPairs = wgrad_tiles::kFactorPairs[kIndex];
};

// `cluster` counts CTAs down and across the output.
template <int kIndex>
void launch_tile(const Wgrad& wgrad, dim3 cluster, int band_rows, cudaStream_t stream) {
  using K = Kernel<WgradMainloop<WgradShape<kIndex>>, WgradScheduler, WgradEpilogue>;
  constexpr WgradTile kTile = K::kTile;
  const Gemm& gemm = wgrad.gemm;
  const TokenGroups& groups = wgrad.groups;
  const int rows = cluster.x * K::kTokens, down = divide_up(gemm.m, rows);
  const Raster raster(down, divide_up<int>(gemm.n, cluster.y * K::kChannels),
                      std::min(down, divide_up(band_rows, rows)));
  const int fixed_bytes =
      kTile.header_bytes() + K::kWarps * kTile.warp_scratch_bytes() + groups.table_bytes();

  typename K::Params params{
      {groups, raster, Divisor(raster.cluster_tiles()), wgrad.out_stride, wgrad.accumulates}};
  params.gemm = gemm;
  params.stages = (kWholeSm - fixed_bytes) / K::kStageBytes;
  params.warp_scratch_bytes = kTile.warp_scratch_bytes();
  const auto codes = [&](Rows<const void> operand, int height, int share) {
    return describe_matrix(operand.data, 1, {height, gemm.k}, operand.pitch, {share, kStep});
  };
  const auto scales = [&](const BlockScales& blocks, int height, int tile) {
    return describe_floats(blocks.data, {divide_up(gemm.k, kStep), height}, blocks.k_stride,
                           {1, tile});
  };
  params.maps = {codes(gemm.a, gemm.m, K::kTokens / cluster.y),
                 codes(gemm.b, gemm.n, K::kChannels / cluster.x),
                 scales(gemm.token_blocks, gemm.m, K::kTokens),
                 scales(gemm.channel_blocks, gemm.n, K::kChannels)};
  if (gemm.output != Float::kFP32) {
    params.chunks =
        describe_stack(gemm.out.data, groups.count, 2 * wgrad.out_stride, {gemm.m, 2 * gemm.n},
                       2 * gemm.out.pitch, {kStripRows, 2 * kTile.chunk_columns()});
  }

  static SmemLimit limit;
  const auto* const kernel = reinterpret_cast<const void*>(gemm_kernel<K>);
  limit.raise(kernel);
  const int clusters = std::min(current_context().device.clusters[cluster.x * cluster.y - 1],
                                groups.count * raster.cluster_tiles());
  trace([&] {
    return "wgrad, " + std::to_string(K::kTokens) + " x " + std::to_string(K::kChannels) +
           ", cluster " + std::to_string(cluster.x) + " x " + std::to_string(cluster.y);
  });
  launch_dependent(kernel,
                   {dim3(clusters * cluster.x, cluster.y), dim3(K::kThreads), stream, cluster,
                    fixed_bytes + params.stages * K::kStageBytes},
                   &params);
}

}  // namespace wgrad_tiles

void launch(const Wgrad& wgrad, cudaStream_t stream) {
  using wgrad_tiles::launch_tile;
  int tile = 0, down = 1, across = 2, band = kBandTokens;
  if (const char* text = std::getenv("QGEMM_TRIAL_WGRAD")) {  // TRIAL
    std::sscanf(text, "%d %d %d %d", &tile, &down, &across, &band);
  }
  if (!current_context().device.clusters[down * across - 1]) down = across = 1;
  constexpr decltype(&launch_tile<0>) kLaunchers[] = {
      launch_tile<0>, launch_tile<1>, launch_tile<2>, launch_tile<3>, launch_tile<4>,
      launch_tile<5>, launch_tile<6>, launch_tile<7>, launch_tile<8>, launch_tile<9>};
  kLaunchers[tile](wgrad, dim3(down, across), band, stream);
}

}  // namespace qgemm
