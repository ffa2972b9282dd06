// A kernel's compile-time shape, its shared memory, and one block's place in the problem.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/common/pipeline.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/dense/params.h"
#include "plan/tile.h"

namespace qgemm::dense {

// Lane `from`'s value. ptxas works a plain expression out again wherever it is used, in the
// mainloop too, but keeps a shuffle's result, and knows that one from lane 0 is uniform.
__device__ __forceinline__ int settle(int value, int from = 0) {
  return __shfl_sync(~0u, value, from);
}

template <Operands kOperands, bool Swapped, int Groups, int Slabs, int Width, bool Promoted,
          int Teams>
struct Config {
  static constexpr Tile kTile{Swapped, Groups, Slabs, Width, Promoted, Teams};
  static constexpr bool kSwapped = Swapped, kPromoted = Promoted;
  static constexpr bool kInteger = kOperands == Operands::kInt8;
  static constexpr int kSlabs = Slabs, kWidth = Width, kWarps = kTile.warps(), kTeams = Teams;
  static constexpr int kTokens = kTile.tokens(), kChannels = kTile.channels();
  static constexpr int kSums = kTile.sums(), kStageBytes = kTile.stage_bytes();
  static constexpr int kRuns = kTile.runs(), kRunLength = kTile.run_length();
  static constexpr int kBatchSteps = kTile.batch_steps(), kStepScales = kTile.step_scales();
  static constexpr int kBatchScales = kTile.batch_scales();

  template <Operands kMixed>
  using Code =
      std::conditional_t<kInteger, int8_t,
                         std::conditional_t<kOperands == kMixed || kOperands == Operands::kE5M2,
                                            cutlass::float_e5m2_t, cutlass::float_e4m3_t>>;
  using TokenCode = Code<Operands::kE5M2xE4M3>;
  using WeightCode = Code<Operands::kE4M3xE5M2>;
  using Mma = std::conditional_t<Swapped, Wgmma<WeightCode, TokenCode, Width>,
                                 Wgmma<TokenCode, WeightCode, Width>>;
  using Sum = typename Mma::Sum;
};

// The loaders' warpgroup comes first, since a block's warps start in order.
constexpr int kLoaderWarps = 4;

// Numbered barriers: the one after set-up, and then one for each team's turn.
constexpr int kSetUpBarrier = 0, kTurnBarrier = 1;

// The epilogue's inputs for one tile.
template <class C>
struct alignas(16) Vectors {
  float token_scale[C::kTokens], channel_scale[C::kChannels], bias[C::kChannels];
  int32_t zero_point[C::kPromoted ? 1 : C::kTokens], column_sum[C::kPromoted ? 1 : C::kChannels];
  Position origin;
};

template <class C>
struct Header {
  static constexpr int kStages = C::kTile.most_stages();

  Vectors<C> vectors;
  alignas(16) float scales[2][C::kBatchScales];
  Barrier full[kStages], empty[kStages], scales_full[2], scales_empty[2];
  Barrier vectors_full[C::kTeams], vectors_empty, parts;
};

template <class C>
struct Block {
  static constexpr int kHeaderBytes = C::kTile.header_bytes();
  static_assert(sizeof(Header<C>) <= kHeaderBytes);
  static_assert(C::kTeams == 1 || (C::kWarps == 4 && !C::kPromoted));

  const Params& params;
  uint8_t* smem;
  dim3 cluster = cute::cluster_shape();  // x: tokens, y: channels, z: slices of K
  dim3 place = cute::block_id_in_cluster();
  int warp = settle(threadIdx.x / 32) - kLoaderWarps;  // negative for a loader
  int lane = threadIdx.x % 32;
  int team = C::kTeams > 1 && warp >= C::kWarps;
  int first_step = place.z * params.slice_steps + min(place.z, params.longer_slices);
  int steps = params.slice_steps + (place.z < params.longer_slices);

  __device__ Header<C>& header() const { return *reinterpret_cast<Header<C>*>(smem); }
  __device__ uint8_t* token_tile(int stage) const {
    return smem + kHeaderBytes + stage * C::kStageBytes;
  }
  __device__ uint8_t* weight_tile(int stage) const {
    return token_tile(stage) + C::kTokens * kStep;
  }
  __device__ uint8_t* scratch(int index) const {
    return token_tile(params.stages) + index * params.warp_scratch_bytes;
  }

  __device__ int rank(int x, int y, int z) const { return x + cluster.x * (y + cluster.y * z); }
  // The blocks that this one exchanges multicast loads with, itself among them.
  __device__ int partners() const { return cluster.x + cluster.y - 1; }

  // Every warp calls this once. Multicast needs the partners' barriers too; split-K can wait
  // longer.
  __device__ void wait_for_barriers() const {
    meet<32 * (kLoaderWarps + C::kTeams * C::kWarps)>(kSetUpBarrier);
    if (partners() > 1) cute::cluster_wait();
  }

  __device__ int group() const { return C::kWarps == 4 ? 0 : warp >> 2; }

  // The first row, within the tile, of this warp's strip of `slab`.
  __device__ int strip_row(int slab) const {
    return (group() * C::kSlabs + slab) * kSlabRows + (warp & 3) * kStripRows;
  }

  __device__ int first_patch() const { return cute::cluster_id_in_grid().x; }
  __device__ int next_patch(int patch, int turns = 1) const {
    return patch + turns * cute::cluster_grid_dims().x;
  }
  __device__ bool exists(int patch) const { return patch < params.raster.patches(); }
  __device__ Position origin_of(int patch) const {
    const Position at = params.raster.at(patch);
    return {int(at.token * cluster.x + place.x) * C::kTokens,
            int(at.channel * cluster.y + place.y) * C::kChannels};
  }
};

}  // namespace qgemm::dense
