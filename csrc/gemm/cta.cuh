// A kernel's compile-time shape, its shared memory, and one CTA's place in the problem.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/gemm.h"
#include "plan/catalogue.h"
#include "plan/raster.h"
#include "plan/tile.h"
#include "sm90/pipeline.cuh"
#include "sm90/sparse_wgmma.cuh"
#include "sm90/wgmma.cuh"

namespace qgemm::tiled {

// Lane `from`'s value. ptxas works a plain expression out again wherever it is used, in the
// mainloop too, but keeps a shuffle's result, and knows that one from lane 0 is uniform.
__device__ __forceinline__ int warp_uniform(int value, int from = 0) {
  return __shfl_sync(~0u, value, from);
}

// The catalogue's kernel at kIndex. Its family's Schedule says what lies where:
//
//   Params, Origin           what the host hands over, and a tile's place, which is a Position
//   stage_arrivals()         how many fill a stage
//   cluster tiles()                how many there are in all
//   origin_of(CTA, cluster tile)  where a CTA's tile of one starts; a whole warp asks
//   token_end(origin)        the first token that the tile must not write
//   channel_blocks(origin)   and channel_scale and bias: those of the tile's weights
template <int kIndex, class ScheduleOfFamily>
struct Config {
  using Schedule = ScheduleOfFamily;
  using Params = typename Schedule::Params;
  using Origin = typename Schedule::Origin;

  static constexpr Operands kOperands = kCatalogue[kIndex].operands;
  static constexpr Tile kTile = kCatalogue[kIndex].tile;
  static constexpr bool kSwapped = kTile.swapped, kPromoted = kTile.promoted;
  static constexpr bool kGrouped = kTile.grouped, kNarrows = kTile.narrows();
  static constexpr bool kSparse = kTile.sparse;
  static constexpr bool kInteger = kOperands == Operands::kInt8;
  static constexpr bool kZeroPoints = kTile.has_zero_points();
  static constexpr int kMmaTiles = kTile.mma_tiles, kWidth = kTile.width,
                       kGranule = kTile.granule();
  static constexpr int kWarps = kTile.warps(), kConsumers = kTile.consumers;
  static constexpr int kTokens = kTile.tokens(), kChannels = kTile.channels();
  static constexpr int kAccumulators = kTile.accumulators(), kStageBytes = kTile.stage_bytes();
  static constexpr int kDepth = kTile.depth, kWeightBytes = kTile.weight_bytes();
  static constexpr int kStepK = kCatalogue[kIndex].step(), kSpans = kSparse ? kStepK / kSpan : 0;
  static constexpr int kRuns = kTile.runs(), kRunLength = kTile.run_length();
  static constexpr int kBatchSteps = kTile.batch_steps(), kStepScales = kTile.step_scales();
  static constexpr int kBatchScales = kTile.batch_scales(), kVectorSets = kTile.vector_sets();

  // In a batch of block scales, each step has its tokens' and then its runs'. An unswapped grouped
  // tile has instead four steps of each token together, as row-major scales do, and the runs' last.
  static constexpr bool kScalesByToken = kGrouped && !kSwapped;
  static __device__ constexpr int token_scale_at(int step, int token) {
    return kScalesByToken ? (step / 4 * kTokens + token) * 4 + step % 4
                          : step * kStepScales + token;
  }
  static __device__ constexpr int run_scale_at(int step, int run) {
    return kScalesByToken ? kBatchSteps * kTokens + step * kRuns + run
                          : step * kStepScales + kTokens + run;
  }

  static constexpr int kThreads = kTile.threads(), kCtasPerSm = kTile.fits_twice() ? 2 : 1;
  static constexpr int kRegisters = kTile.registers();
  // Whether the consumers borrow the loaders' registers.
  static constexpr bool kBorrows = kRegisters > kTile.registers_at_launch(kCtasPerSm);

  template <Operands kMixed>
  using Code =
      std::conditional_t<kInteger, int8_t,
                         std::conditional_t<kOperands == kMixed || kOperands == Operands::kE5M2,
                                            cutlass::float_e5m2_t, cutlass::float_e4m3_t>>;
  using TokenCode = Code<Operands::kE5M2xE4M3>;
  using WeightCode = Code<Operands::kE4M3xE5M2>;
  template <int kColumns>
  using Mma = std::conditional_t<kSwapped, Wgmma<WeightCode, TokenCode, kColumns>,
                                 Wgmma<TokenCode, WeightCode, kColumns>>;
  using SparseMma = SparseWgmma<kOperands, kWidth, kDepth>;
  using Accumulator = typename std::conditional_t<kSparse, SparseMma, Mma<kWidth>>::Accumulator;
};

// The loaders' warpgroup comes first, since a CTA's warps start in order.
constexpr int kLoaderWarps = 4;

// Numbered barriers: the one after set-up, and then one for each ping-pong consumer's turn.
constexpr int kSetUpBarrier = 0, kTurnBarrier = 1;

// The epilogue's inputs for one tile.
template <class C>
struct alignas(16) Vectors {
  float token_scale[C::kTokens], channel_scale[C::kChannels], bias[C::kChannels];
  int32_t zero_point[C::kZeroPoints ? C::kTokens : 1],
      column_sum[C::kZeroPoints ? C::kChannels : 1];
  typename C::Origin origin;
};

template <class C>
struct Header {
  static constexpr int kStages = C::kTile.most_stages();

  float scales[2][C::kBatchScales];  // first, since TMA needs them aligned
  Vectors<C> vectors[C::kVectorSets];
  Barrier full[kStages], empty[kStages], scales_full[2], scales_empty[2];
  Barrier vectors_full[C::kConsumers * C::kVectorSets], vectors_empty[C::kVectorSets],
      partials_full;
};

template <class C>
struct Cta {
  static constexpr int kHeaderBytes = C::kTile.header_bytes();
  static_assert(sizeof(Header<C>) <= kHeaderBytes);
  static_assert(C::kConsumers == 1 || (C::kWarps == 4 && !C::kPromoted && !C::kGrouped));

  const typename C::Params& params;
  uint8_t* smem;
  typename C::Schedule schedule{params};
  dim3 cluster = cute::cluster_shape();  // x: tokens, y: channels, z: splits of K
  dim3 place = cute::block_id_in_cluster();
  int warp = warp_uniform(threadIdx.x / 32) - kLoaderWarps;  // negative for a loader
  int lane = threadIdx.x % 32;
  int consumer = C::kConsumers > 1 && warp >= C::kWarps;
  int first_step = params.first_step(place.z), steps = params.steps(place.z);

  __device__ Header<C>& header() const { return *reinterpret_cast<Header<C>*>(smem); }
  __device__ uint8_t* token_tile(int stage) const {
    return smem + kHeaderBytes + stage * C::kStageBytes;
  }
  __device__ uint8_t* weight_tile(int stage) const {
    return token_tile(stage) + C::kDepth * C::kTokens * kStep;
  }
  __device__ uint8_t* position_tile(int stage) const {
    return weight_tile(stage) + C::kChannels * C::kWeightBytes;
  }
  __device__ uint8_t* scratch(int index) const {
    return token_tile(params.stages) + index * params.warp_scratch_bytes;
  }

  __device__ int rank(int x, int y, int z) const { return x + cluster.x * (y + cluster.y * z); }
  // The CTAs that this one exchanges multicast loads with, itself among them.
  __device__ int partners() const { return cluster.x + cluster.y - 1; }

  // Every warp calls this once. Multicast needs the partners' barriers too; split-K can wait
  // longer.
  __device__ void wait_for_barriers() const {
    named_barrier_sync<C::kThreads>(kSetUpBarrier);
    if (partners() > 1) cute::cluster_wait();
  }

  // Whether a strip's channels are 8 gates and then their 8 ups, and become 8 results.
  __device__ bool gated() const {
    if constexpr (C::kNarrows) return params.gated;
    return false;
  }
  // The row of the weights that a channel has. Past the edge, the last one repeats.
  __device__ int weight_row(int channel) const {
    const int n = params.gemm.n, last = min(channel, n - 1);
    return gated() ? last / 16 * 8 + last % 8 + (last & 8 ? n / 2 : 0) : last;
  }

  __device__ int warpgroup() const { return C::kWarps == 4 ? 0 : warp >> 2; }

  // The first row, within the tile, of this warp's strip of `mma_tile`.
  __device__ int strip_row(int mma_tile) const {
    return (warpgroup() * C::kMmaTiles + mma_tile) * kMmaRows + (warp & 3) * kStripRows;
  }

  __device__ int first_tile() const { return cute::cluster_id_in_grid().x; }
  __device__ int next_tile(int cluster_tile, int turns = 1) const {
    return cluster_tile + turns * cute::cluster_grid_dims().x;
  }
  __device__ bool exists(int cluster_tile) const { return cluster_tile < schedule.cluster_tiles(); }
};

}  // namespace qgemm::tiled
