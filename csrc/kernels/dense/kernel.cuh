// The dense product at every size: a persistent kernel whose tile is fixed at compile time, and
// whose stages, multicast, split of K and tile order are set at launch.
//
//   role       warps       waits for      signals        does
//   operands   1 thread    empty[s]       full[s]        TMA loads of stage s, multicast
//   scales     1           empty[s]       full[s]        stage s's block scales, if any
//   vectors    1           vectors_empty  vectors_full   the epilogue's inputs for a tile
//   consumers  4 * groups  full[s]        empty[s]       wgmma; signals every multicast partner
//                          parts          parts          split-K: one block waits, the others send
//                          vectors_full   vectors_empty  the epilogue, then the writes
//
// Consumer warps never wait for each other outside wgmma, so one warpgroup's epilogue overlaps
// another's mainloop. They touch global memory only after a loader has waited for the kernel
// before this one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/dense/block.cuh"
#include "kernels/dense/epilogue.cuh"
#include "kernels/dense/loaders.cuh"
#include "kernels/dense/mainloop.cuh"
#include "kernels/dense/split_k.cuh"
#include "kernels/dense/writer.cuh"

namespace qgemm::dense {

template <class C>
__device__ __forceinline__ void set_up(const Block<C>& block) {
  const Params& params = block.params;
  Header<C>& header = block.header();
  const bool block_scaled = C::kPromoted && params.gemm.token_blocks.data;
  if (block.warp == C::kWarps && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.weights);
    cute::prefetch_tma_descriptor(&params.tokens);
  }
  if (threadIdx.x < params.stages) {
    header.full[threadIdx.x].init(block_scaled ? 1 + 32 : 1);
    header.empty[threadIdx.x].init(C::kWarps * block.partners());
  } else if (threadIdx.x == 32) {
    header.vectors_full.init(32);
    header.vectors_empty.init(C::kWarps);
    header.parts.init(1);
    if (block.cluster.z > 1) header.parts.arrive_and_expect(incoming_bytes(block));
  }
  if (C::kPromoted && !block_scaled) {
#pragma unroll 1
    for (int i = threadIdx.x; i < params.stages * Header<C>::kStepScales; i += blockDim.x) {
      header.step_scales[i] = kNoScale;
    }
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();

  // Multicast needs the partners' barriers at once. Split-K can wait for them later.
  if (block.partners() > 1 || block.cluster.z > 1) cute::cluster_arrive_relaxed();
  if (block.partners() > 1) cute::cluster_wait();
}

template <class C>
__device__ __forceinline__ void consume(const Block<C>& block) {
  Header<C>& header = block.header();
  Mainloop<C> mainloop(block);
  const Owner owner = owner_of_warp(block);
  Writer<C> writer(block, owner.scratch);
  int parity = 0;
  for (int patch = block.first_patch(); block.exists(patch); patch = block.next_patch(patch)) {
    typename C::Sum sums[C::kSums];
    mainloop.run(sums, [&](int step) { writer.keep_pace(step); });
    if (block.cluster.z > 1) {
      if (block.partners() == 1) cute::cluster_wait();
      if (!sum_slices(block, owner, sums)) return;
    }

    float values[C::kSums];
    header.vectors_full.wait(parity);
    parity ^= 1;
    const Position origin = header.vectors.origin;
    dequantize_sums(block, sums, values);
    __syncwarp();
    if (block.lane == 0) header.vectors_empty.arrive();
    activate_values(block.params.gemm.activation, values);
    writer.accept(values, origin);
  }
  writer.finish();
}

template <class C>
struct Resources {
  static constexpr int kThreads = C::kTile.threads(), kBlocks = C::kTile.fits_twice() ? 2 : 1;
  static constexpr int kRegisters = C::kTile.registers();
  // Whether the consumers borrow the loaders' registers.
  static constexpr bool kBorrow = kRegisters > C::kTile.registers_at_launch(kBlocks);
};

template <class C>
__global__ void __launch_bounds__(Resources<C>::kThreads, Resources<C>::kBlocks)
    dense_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSmemAlignment) uint8_t smem[];
  const Block<C> block{params, smem};
  set_up(block);

  if (block.warp >= C::kWarps) {
    if constexpr (Resources<C>::kBorrow) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const int role = block.warp - C::kWarps;
    if (role == 0) {
      if (cute::elect_one_sync()) load_operands(block);
    } else if (role == 1) {
      load_vectors(block);
    } else if constexpr (C::kPromoted) {
      if (role == 2 && params.gemm.token_blocks.data) load_block_scales(block);
    }
  } else {
    if constexpr (Resources<C>::kBorrow) {
      cutlass::arch::warpgroup_reg_alloc<Resources<C>::kRegisters>();
    }
    consume(block);
  }
}

}  // namespace qgemm::dense
