// A kernel's compile-time shape, its shared memory, and one CTA's place in the problem.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "plan/catalogue.h"
#include "plan/raster.h"
#include "sm90/dependent.cuh"
#include "sm90/pipeline.cuh"

namespace qgemm {

// The kernel at kIndex of a catalogue, as constants that device code can read.
template <int kIndex, const auto& kSpecs = kCatalogue>
struct TileShape {
  static constexpr Operands kOperands = kSpecs[kIndex].operands;
  static constexpr Tile kTile = kSpecs[kIndex].tile;
  static constexpr bool kSwapped = kTile.swapped, kPromoted = kTile.promoted;
  static constexpr bool kGrouped = kTile.grouped, kSparse = kTile.sparse, kMixed = kTile.mixed();
  static constexpr int kDecoderIndex = kSpecs[kIndex].decoder, kScaleBytes = kTile.scale_bytes();
  static constexpr bool kNarrows = kTile.narrows(), kGates = kTile.gates();
  static constexpr bool kSkips = kTile.skips();
  static constexpr bool kInteger = kOperands == Operands::kInt8;
  static constexpr bool kSharesScales = kTile.shares_scales, kExtended = kTile.extended;
  static constexpr bool kZeroPoints = kTile.has_zero_points();
  static constexpr int kMmaTiles = kTile.mma_tiles, kWidth = kTile.width;
  static constexpr int kWarps = kTile.warps(), kConsumers = kTile.consumers;
  static constexpr int kTokens = kTile.tokens(), kChannels = kTile.channels();
  static constexpr int kGranule = kTile.granule(), kVectorSets = kTile.vector_sets();
  static constexpr int kAccumulators = kTile.accumulators(), kStageBytes = kTile.stage_bytes();
  static constexpr int kDepth = kTile.depth, kWeightBytes = kTile.weight_bytes();
  static constexpr int kStepK = kSpecs[kIndex].step();
  static constexpr bool kLeads = kTile.leads();
  static constexpr bool kHasHighPart = kSpecs[kIndex].has_high_part();
  static constexpr int kSumRegisters = kSpecs[kIndex].sum_registers();

  static constexpr int kThreads = kTile.threads(), kCtasPerSm = kTile.fits_twice() ? 2 : 1;
  static constexpr int kRegisters = kSpecs[kIndex].registers();
  // Whether the consumers borrow the producers' registers.
  static constexpr bool kBorrows = kRegisters > kTile.registers_at_launch(kCtasPerSm);

  using Accumulator = std::conditional_t<kInteger, uint32_t, float>;

  static __device__ __forceinline__ Position position_of(int row, int column) {
    return kSwapped ? Position{column, row} : Position{row, column};
  }
  // How far a thread's accumulator `i` lies from its first. It is a constant wherever `i` is.
  static __device__ __forceinline__ Position offset_of_accumulator(int i) {
    const int mma_tile = i / (kWidth / 2), within = i % (kWidth / 2);
    return position_of(mma_tile * kMmaRows + within / 2 % 2 * 8, within / 4 * 8 + within % 2);
  }
};

// The producers, as `Cta::warp` numbers them. They come first, since a CTA's warps start in order.
enum ProducerWarp { kOperandWarp = -4, kVectorWarp, kScaleWarp, kSpareWarp };

// Named barriers: the one after set-up, and then one for each ping-pong consumer's turn.
constexpr int kSetUpBarrier = 0, kTurnBarrier = 1;

// Shared memory is this, then the stages, then each consumer warp's scratch.
template <class C>
struct Header {
  static constexpr int kStages = C::kTile.most_stages();

  typename C::Mainloop::Storage mainloop;  // first, so that it is aligned for TMA
  typename C::Epilogue::template Storage<C> epilogue;
  Barrier full[kStages], empty[kStages], partials_full;
};

template <class C>
struct Cta {
  static constexpr int kHeaderBytes = C::kTile.header_bytes();
  static_assert(sizeof(Header<C>) <= kHeaderBytes);
  static_assert(C::kConsumers == 1 || (C::kWarps == 4 && !C::kPromoted && !C::kGrouped));

  const typename C::Params& params;
  uint8_t* smem;
  typename C::Scheduler scheduler{params.schedule};
  dim3 cluster = cute::cluster_shape();  // x: tokens, y: channels, z: splits of K
  dim3 place = cute::block_id_in_cluster();
  int warp = warp_uniform(threadIdx.x / 32) + kOperandWarp;  // negative for a producer
  int lane = threadIdx.x % 32;
  int consumer = C::kConsumers > 1 && warp >= C::kWarps;
  int first_step = scheduler.first_step(place.z), steps = scheduler.steps(place.z);

  __device__ Header<C>& header() const { return *reinterpret_cast<Header<C>*>(smem); }
  __device__ uint8_t* stage(int index) const {
    return smem + kHeaderBytes + index * C::kStageBytes;
  }
  __device__ uint8_t* scratch(int index) const {
    return stage(params.stages) + index * params.warp_scratch_bytes;
  }

  __device__ int rank(int x, int y, int z) const { return x + cluster.x * (y + cluster.y * z); }
  // The CTAs that this one exchanges multicast loads with, itself among them.
  __device__ int partners() const { return cluster.x + cluster.y - 1; }

  // Each warp calls this once. Multicast needs the partners' barriers too; split-K can wait longer.
  __device__ void wait_for_barriers() const {
    named_barrier_sync<C::kThreads>(kSetUpBarrier);
    if (partners() > 1) cute::cluster_wait();
  }

  // Whether the tile's channels are gates and ups, zipped, and become half as many results.
  __device__ bool gated() const { return C::kGates && params.gemm.epilogue.gated; }

  __device__ int warpgroup() const { return C::kWarps == 4 ? 0 : warp >> 2; }

  // The first row, within the tile, of this warp's strip of `mma_tile`.
  __device__ int strip_row(int mma_tile) const {
    return (warpgroup() * C::kMmaTiles + mma_tile) * kMmaRows + (warp & 3) * kStripRows;
  }
  // Where the thread's first accumulator lies in the tile.
  __device__ __forceinline__ Position first_accumulator() const {
    return C::position_of(strip_row(0) + lane / 4, lane % 4 * 2);
  }

  __device__ int first_tile() const { return cute::cluster_id_in_grid().x; }
  __device__ int next_tile(int cluster_tile, int turns = 1) const {
    return cluster_tile + turns * cute::cluster_grid_dims().x;
  }
  __device__ bool exists(int cluster_tile) const {
    return cluster_tile < scheduler.cluster_tiles();
  }
  __device__ int token_end(typename C::Origin at) const { return scheduler.token_end(*this, at); }

  // A producer warp calls `load(origin)` for each of the CTA's tiles. It has at least one.
  template <class Load>
  __device__ __forceinline__ void for_each_tile(Load load) const {
    int cluster_tile = first_tile();
#pragma unroll 1
    do {
      load(scheduler.origin_of(*this, cluster_tile));
      cluster_tile = next_tile(cluster_tile);
    } while (exists(cluster_tile));
  }
};

}  // namespace qgemm
