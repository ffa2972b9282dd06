// The dense product at every size: a persistent kernel whose tile is fixed at compile time, and
// whose stages, multicast, split of K and tile order are set at launch.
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

#include "kernels/dense/block.cuh"
#include "kernels/dense/epilogue.cuh"
#include "kernels/dense/loaders.cuh"
#include "kernels/dense/mainloop.cuh"
#include "kernels/dense/promoted.cuh"
#include "kernels/dense/split_k.cuh"
#include "kernels/dense/writer.cuh"

namespace qgemm::dense {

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
      init(header.full, 1);
    } else if (threadIdx.x == 64) {
      init(header.empty, C::kWarps * block.partners());
    } else if (threadIdx.x == 96) {
      init(header.scales_full, 32);
      init(header.scales_empty, C::kWarps);
      init(header.vectors_full, 1);
      header.vectors_empty.init(C::kWarps);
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
  const Owner owner = prepare_to_sum(block);
  Writer<C> writer(block, block.scratch(owner.scratch));
  const bool usual_output =
      settle(gemm.output != Float::kFP32 && gemm.activation == Activation::kNone);
  // Only a mainloop that leaves its warps idle has time to write the tile before.
  constexpr bool kWritesLater = !C::kPromoted && C::kTeams == 1;
  const bool has_vectors = gemm.token_scale.data || gemm.bias.data;
  std::conditional_t<C::kPromoted, PromotedMainloop<C>, FastMainloop<C>> mainloop(block);

  int patch = block.next_patch(block.first_patch(), block.team);
  for (int parity = 0; block.exists(patch); parity ^= 1) {
    typename C::Sum sums[C::kSums];
    mainloop.run(sums, patch, [&](int step) {
      if (kWritesLater) writer.keep_pace(step);
    });
    patch = block.next_patch(patch, C::kTeams);
    if (C::kTeams == 1 && block.cluster.z > 1 && !sum_slices(block, owner, sums)) return;

    header.vectors_full[block.team].wait(parity);
    const Position origin = header.vectors.origin;
    const auto release_vectors = [&] {
      __syncwarp();
      if (block.lane == 0) header.vectors_empty.arrive();
    };
    remove_zero_points(block, sums);
    if constexpr (C::kPromoted) {
      if (has_vectors) {
#pragma unroll
        for (int i = 0; i < C::kSums; ++i) sums[i] = dequantize_sum(block, sums, i);
      }
    }
    const auto value = [&](int i) {
      return C::kPromoted ? float(sums[i]) : dequantize_sum(block, sums, i);
    };

    if (usual_output && !(kWritesLater && block.exists(patch))) {
      writer.write_now(value, origin);
      if (kWritesLater) return;
      release_vectors();
      continue;
    }
    float values[C::kSums];
#pragma unroll
    for (int i = 0; i < C::kSums; ++i) values[i] = value(i);
    release_vectors();
    activate_values(gemm.activation, values);
    writer.park(values, origin);
    if (!kWritesLater) writer.write_parked();
  }
  if (kWritesLater) writer.write_parked();
  writer.wait_for_slots();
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
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&params.weights.whole);
    cute::prefetch_tma_descriptor(params.token_shares.whole ? &params.tokens.whole
                                                            : &params.tokens.edge);
  }
  const Block<C> block{
      params, static_cast<uint8_t*>(__cvta_shared_to_generic(settle(shared_address(smem))))};
  make_barriers(block);

  if (block.warp < 0) {
    if constexpr (Resources<C>::kBorrow) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const int role = block.warp + kLoaderWarps;
    if (role == 0) return load_operands(block);
    if (role == 3 && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.weights.edge);
      cute::prefetch_tma_descriptor(&params.tokens.edge);
      if (C::kPromoted && params.aligned_output) cute::prefetch_tma_descriptor(&params.chunks);
    }
    __syncwarp();
    block.wait_for_barriers();
    if (role == 1) load_vectors(block);
    if constexpr (C::kPromoted) {
      if (role == 2) load_block_scales(block);
    }
  } else {
    block.wait_for_barriers();
    if constexpr (Resources<C>::kBorrow) {
      cutlass::arch::warpgroup_reg_alloc<Resources<C>::kRegisters>();
    }
    consume(block);
  }
}

}  // namespace qgemm::dense
