// What the dense and the grouped kernel share: a persistent CTA whose tile is fixed at compile
// time, and whose stages, multicast and tile order are set at launch.
//
//   role       warps       waits for      signals        does
//   operands   1           empty[s]       full[s]        TMA loads of stage s, multicast
//   scales     1           scales_empty   scales_full    a batch of block scales, if promoted
//   vectors    1           vectors_empty  vectors_full   the epilogue's inputs for a tile
//   consumers  4 * groups  full[s]        empty[s]       wgmma; signals every multicast partner
//                          scales_full    scales_empty   promotion
//                          parts          parts          split-K: one CTA waits, the others send
//                          vectors_full   vectors_empty  the epilogue, then the writes
//
// Consumer warps never wait for each other outside wgmma, so one warpgroup's epilogue overlaps
// another's mainloop. They touch global memory only after a loader has waited for the kernel
// before this one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue/vectors.cuh"
#include "epilogue/visitor.cuh"
#include "epilogue/writer.cuh"
#include "gemm/cta.cuh"
#include "gemm/mainloop/block_scale_loader.cuh"
#include "gemm/mainloop/block_scaled.cuh"
#include "gemm/mainloop/fast_accum.cuh"
#include "gemm/scheduler/split_k.cuh"

namespace qgemm::tiled {

// The loaders' warps, as `Cta::warp` numbers them.
enum Loader { kOperandLoader = -kLoaderWarps, kVectorLoader, kScaleLoader, kSpareLoader };

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(kSmemAlignment) uint8_t smem[];
  return static_cast<uint8_t*>(__cvta_shared_to_generic(warp_uniform(shared_address(smem))));
}

template <class C>
__device__ __forceinline__ void lend_registers() {
  if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
}

template <class C>
__device__ __forceinline__ void borrow_registers() {
  if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
}

// Every instruction before the first load adds to a call's time where CTAs cannot start early. So
// three other warps make the barriers while the operands' warp finds its tile. It is one thread in
// each, since lanes that make different barriers take turns, with a fence for each.
template <class C>
__device__ __forceinline__ void make_barriers(const Cta<C>& cta) {
  Header<C>& header = cta.header();
  const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
    for (Barrier& barrier : barriers) barrier.init(arrivals);
  };
  if (cta.warp > -kLoaderWarps && cta.warp < 0) {
    if (threadIdx.x == 32) {
      init(header.full, cta.schedule.stage_arrivals());
    } else if (threadIdx.x == 64) {
      init(header.empty, C::kWarps * cta.partners());
    } else if (threadIdx.x == 96) {
      init(header.scales_full, 32);
      init(header.scales_empty, C::kWarps);
      init(header.vectors_full, kVectorArrivals);
      init(header.vectors_empty, 32 * C::kWarps);
      header.partials_full.init(1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
  }
  if (cta.partners() > 1 || cta.cluster.z > 1) cute::cluster_arrive_relaxed();
}

template <class C>
__device__ __forceinline__ void consume(const Cta<C>& cta) {
  const Gemm& gemm = cta.params.gemm;
  Header<C>& header = cta.header();
  constexpr bool kSplits = C::kConsumers == 1 && !C::kGrouped;
  const Owner owner = C::kGrouped ? Owner{0, cta.warp} : prepare_split_k(cta);
  Writer<C> writer(cta, cta.scratch(owner.scratch));
  const bool usual_output = warp_uniform(gemm.output != Float::kFP32 &&
                                         gemm.activation == Activation::kNone && !cta.gated());
  // Only a mainloop that leaves its warps idle has time to write the tile before.
  constexpr bool kWritesLater = !C::kPromoted && C::kConsumers == 1;
  const bool has_vectors = gemm.token_scale.data || gemm.bias.data;
  std::conditional_t<C::kPromoted, PromotedMainloop<C>, FastMainloop<C>> mainloop(cta);

  int cluster_tile = cta.next_tile(cta.first_tile(), cta.consumer);
  for (Cursor set{0, 0}; cta.exists(cluster_tile); set.advance(C::kVectorSets)) {
    typename C::Accumulator acc[C::kAccumulators];
    mainloop.run(acc, cluster_tile, [&](int step) {
      if (kWritesLater) writer.keep_pace(step);
    });
    cluster_tile = cta.next_tile(cluster_tile, C::kConsumers);
    if (kSplits && cta.cluster.z > 1 && !reduce_splits(cta, owner, acc)) return;

    header.vectors_full[cta.consumer + set.stage].wait(set.parity);
    const Vectors<C>& vectors = header.vectors[set.stage];
    const typename C::Origin origin = vectors.origin;
    remove_zero_points(cta, vectors, acc);
    if constexpr (C::kPromoted) {
      if (has_vectors) {
#pragma unroll
        for (int i = 0; i < C::kAccumulators; ++i)
          acc[i] = dequantize_accumulator(cta, vectors, acc, i);
      }
    }
    const auto value = [&](int i) {
      return C::kPromoted ? float(acc[i]) : dequantize_accumulator(cta, vectors, acc, i);
    };

    if (usual_output && !(kWritesLater && cta.exists(cluster_tile))) {
      writer.write_now(value, origin);
      if (kWritesLater) return;
      header.vectors_empty[set.stage].arrive();
      continue;
    }
    float values[C::kAccumulators];
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) values[i] = value(i);
    header.vectors_empty[set.stage].arrive();
    if constexpr (!C::kGrouped) activate_values(gemm.activation, values);
    writer.park(values, origin);
    if (!kWritesLater) writer.write_parked();
  }
  if (kWritesLater) writer.write_parked();
  writer.wait_for_slots();
}

}  // namespace qgemm::tiled
