// Builds the weight gradient's kernel from its parts, and launches it.
#include "gemm/kernel.cuh"
#include "sm90/device.h"
#include "wgrad/epilogue.cuh"
#include "wgrad/mainloop.cuh"
#include "wgrad/scheduler.cuh"
#include "wgrad/wgrad.h"

namespace qgemm {
namespace wgrad_tile {

struct WgradTile : Tile {
  constexpr int warp_scratch_bytes() const { return width / kChunkColumns * kChunkBytes; }
  // Each stage's scales and barriers.
  constexpr int header_bytes() const {
    return round_up(most_stages() * (4 * (tokens() + channels()) + 16) + 128, kSmemAlignment);
  }
};

// Adding a step takes a warpgroup twice as long as multiplying it, so three keep the tensor cores
// busy. Multicast gains nothing.
inline constexpr KernelSpec kSpecs[] = {
    {Family::kDense, Operands::kE4M3, {false, 3, 1, 128, true}}};

struct Shape : TileShape<0, kSpecs> {
  static constexpr WgradTile kTile{kSpecs[0].tile};
  static constexpr bool kExtended = true;  // so that its epilogue is told of each tile
};

}  // namespace wgrad_tile

void launch(const Wgrad& wgrad, cudaStream_t stream) {
  using K = Kernel<WgradMainloop<wgrad_tile::Shape>, WgradScheduler, WgradEpilogue>;
  constexpr auto kTile = K::kTile;
  const Gemm& gemm = wgrad.gemm;
  const TokenGroups& groups = wgrad.groups;
  const int down = divide_up(gemm.m, K::kTokens);
  const Raster raster(down, divide_up(gemm.n, K::kChannels),
                      std::min(down, divide_up(kBandTokens, K::kTokens)));
  const int fixed_bytes =
      kTile.header_bytes() + K::kWarps * kTile.warp_scratch_bytes() + groups.table_bytes();

  K::Params params{
      {groups, raster, Divisor(raster.cluster_tiles()), wgrad.out_stride, wgrad.accumulates}};
  params.gemm = gemm;
  params.stages = (kWholeSm - fixed_bytes) / K::kStageBytes;
  params.warp_scratch_bytes = kTile.warp_scratch_bytes();
  const auto codes = [&](Rows<const void> operand, int height, int tile) {
    return describe_matrix(operand.data, 1, {height, gemm.k}, operand.pitch, {tile, kStep});
  };
  const auto scales = [&](const BlockScales& blocks, int height, int tile) {
    return describe_floats(blocks.data, {divide_up(gemm.k, kStep), height}, blocks.k_stride,
                           {1, tile});
  };
  params.maps = {codes(gemm.a, gemm.m, K::kTokens), codes(gemm.b, gemm.n, K::kChannels),
                 scales(gemm.token_blocks, gemm.m, K::kTokens),
                 scales(gemm.channel_blocks, gemm.n, K::kChannels)};
  if (gemm.output != Float::kFP32) {
    params.chunks =
        describe_stack(gemm.out.data, groups.count, 2 * wgrad.out_stride, {gemm.m, 2 * gemm.n},
                       2 * gemm.out.pitch, {kStripRows, 2 * kChunkColumns});
  }

  static SmemLimit limit;
  const auto* const kernel = reinterpret_cast<const void*>(gemm_kernel<K>);
  limit.raise(kernel);
  const int ctas = std::min(current_context().device.sms(), groups.count * raster.cluster_tiles());
  trace(
      [] { return "wgrad, " + std::to_string(K::kTokens) + " x " + std::to_string(K::kChannels); });
  launch_dependent(kernel,
                   {dim3(ctas),
                    dim3(K::kThreads),
                    stream,
                    {1, 1, 1},
                    fixed_bytes + params.stages * K::kStageBytes},
                   &params);
}

}  // namespace qgemm
