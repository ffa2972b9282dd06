// What the dense and the grouped kernel share: a persistent block whose tile is fixed at compile
// time, and whose stages, multicast and tile order are set at launch.
//
//   role       warps       waits for      signals        does
//   operands   1           empty[s]       full[s]        TMA loads of stage s, multicast
//   scales     1           scales_empty   scales_full    a batch of block scales, if promoted
//   vectors    1           vectors_empty  vectors_full   the epilogue's inputs for a tile
//   consumers  4 * groups  full[s]        empty[s]       wgmma; signals every multicast partner
//                          scales_full    scales_empty   promotion
//                          parts          parts          split-K: one block waits, the others send
//                          vectors_full   vectors_empty  the epilogue, then the writes
//
// Consumer warps never wait for each other outside wgmma, so one warpgroup's epilogue overlaps
// another's mainloop. They touch global memory only after a loader has waited for the kernel
// before this one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/tiled/block.cuh"
#include "kernels/tiled/block_scales.cuh"
#include "kernels/tiled/epilogue.cuh"
#include "kernels/tiled/loaders.cuh"
#include "kernels/tiled/mainloop.cuh"
#include "kernels/tiled/promoted.cuh"
#include "kernels/tiled/split_k.cuh"
#include "kernels/tiled/writer.cuh"

namespace qgemm::tiled {

// The loaders' warps, as `Block::warp` numbers them.
enum Loader { kOperandLoader = -kLoaderWarps, kVectorLoader, kScaleLoader, kSpareLoader };

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(kSmemAlignment) uint8_t smem[];
  return static_cast<uint8_t*>(__cvta_shared_to_generic(settle(shared_address(smem))));
}

template <class C>
__device__ __forceinline__ void lend_registers() {
  if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
}

template <class C>
__device__ __forceinline__ void borrow_registers() {
  if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
}

// Every instruction before the first load adds to a call's time where blocks cannot start early. So
// three other warps make the barriers while the operands' warp finds its tile. It is one thread in
// each, since lanes that make different barriers take turns, with a fence for each.
template <class C>
__device__ __forceinline__ void make_barriers(const Block<C>& block) {
  Header<C>& header = block.header();
  const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
    for (Barrier& barrier : barriers) barrier.init(arrivals);
  };
  if (block.warp > -kLoaderWarps && block.warp < 0) {
    if (threadIdx.x == 32) {
      init(header.full, block.schedule.stage_arrivals());
    } else if (threadIdx.x == 64) {
      init(header.empty, C::kWarps * block.partners());
    } else if (threadIdx.x == 96) {
      init(header.scales_full, 32);
      init(header.scales_empty, C::kWarps);
      init(header.vectors_full, kVectorArrivals);
      init(header.vectors_empty, 32 * C::kWarps);
      header.parts.init(1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
  }
  if (block.partners() > 1 || block.cluster.z > 1) cute::cluster_arrive_relaxed();
}

template <class C>
__device__ __forceinline__ void consume(const Block<C>& block) {
  const Gemm& gemm = block.params.gemm;
  Header<C>& header = block.header();
  constexpr bool kSplits = C::kTeams == 1 && !C::kGrouped;
  const Owner owner = C::kGrouped ? Owner{0, block.warp} : prepare_to_sum(block);
  Writer<C> writer(block, block.scratch(owner.scratch));
  const bool usual_output =
      settle(gemm.output != Float::kFP32 && gemm.activation == Activation::kNone && !block.gated());
  // Only a mainloop that leaves its warps idle has time to write the tile before.
  constexpr bool kWritesLater = !C::kPromoted && C::kTeams == 1;
  const bool has_vectors = gemm.token_scale.data || gemm.bias.data;
  std::conditional_t<C::kPromoted, PromotedMainloop<C>, FastMainloop<C>> mainloop(block);

  int patch = block.next_patch(block.first_patch(), block.team);
  for (Cursor set{0, 0}; block.exists(patch); set.advance(C::kVectorSets)) {
    typename C::Sum sums[C::kSums];
    mainloop.run(sums, patch, [&](int step) {
      if (kWritesLater) writer.keep_pace(step);
    });
    patch = block.next_patch(patch, C::kTeams);
    if (kSplits && block.cluster.z > 1 && !sum_slices(block, owner, sums)) return;

    header.vectors_full[block.team + set.stage].wait(set.parity);
    const Vectors<C>& vectors = header.vectors[set.stage];
    const typename C::Origin origin = vectors.origin;
    remove_zero_points(block, vectors, sums);
    if constexpr (C::kPromoted) {
      if (has_vectors) {
#pragma unroll
        for (int i = 0; i < C::kSums; ++i) sums[i] = dequantize_sum(block, vectors, sums, i);
      }
    }
    const auto value = [&](int i) {
      return C::kPromoted ? float(sums[i]) : dequantize_sum(block, vectors, sums, i);
    };

    if (usual_output && !(kWritesLater && block.exists(patch))) {
      writer.write_now(value, origin);
      if (kWritesLater) return;
      header.vectors_empty[set.stage].arrive();
      continue;
    }
    float values[C::kSums];
#pragma unroll
    for (int i = 0; i < C::kSums; ++i) values[i] = value(i);
    header.vectors_empty[set.stage].arrive();
    if constexpr (!C::kGrouped) activate_values(gemm.activation, values);
    writer.park(values, origin);
    if (!kWritesLater) writer.write_parked();
  }
  if (kWritesLater) writer.write_parked();
  writer.wait_for_slots();
}

}  // namespace qgemm::tiled
