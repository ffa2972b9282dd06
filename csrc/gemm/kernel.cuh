// Every GEMM but CUTLASS's: a persistent CTA whose tile is fixed at compile time, and whose stages,
// multicast, split of K and tile order are set at launch.
//
//   role       warps  waits for      signals        does
//   operands   1      empty[s]       full[s]        Mainloop::load: fills stage s
//   vectors    1      vectors_empty  vectors_full   Epilogue::load: a tile's scales and bias
//   helpers    2                                    Mainloop::assist: block scales, or a gather
//   consumers  4 a    full[s]        empty[s]       Mainloop::Consumer: wgmma
//              warp-  partials_full  partials_full  split-K: one CTA waits, the others send
//              group  vectors_full   vectors_empty  Epilogue::Consumer: the results, and the writes
//
// Consumer warps never wait for each other outside wgmma, so one warpgroup's epilogue overlaps
// another's mainloop. They touch global memory only after they or a producer have waited for the
// kernel before this one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/cta.cuh"
#include "gemm/params.h"
#include "gemm/scheduler/split_k.cuh"

namespace qgemm {

// The parts are handed a Cta<C>, where C is this Kernel.
//
// A Mainloop decides what a stage holds, and moves it through stages.cuh's two ends:
//   Shape, Loads            its TileShape, and its part of the KernelParams
//   Storage                 what else it keeps in shared memory, with an init() for barriers
//   kHasIdleTime            whether `meanwhile` has the time to write the tile before
//   prefetch<C>(params), prefetch_rest(cta)   its TMA descriptors: the first load's, and any others
//   stage_arrivals(cta)     how many arrivals fill a stage
//   load(cta), assist(cta)  the loop of the operands' warp, and those of the two helpers
//   Consumer<C>             run(acc, cluster_tile, meanwhile) leaves one tile's accumulators. With
//                           kSharesScales, share(channel_scales) comes first
//
// A Scheduler says which tiles there are:
//   Schedule, Origin        its part of the KernelParams, and a tile's place, which is a Position
//   kStatic                 whether the host knows the tiles. If not, all threads call prepare(cta)
//   cluster_tiles()         how many there are
//   origin_of(cta, index)   where this CTA's share of one starts; a whole warp asks
//   token_end(cta, origin), group(origin)   the first token that it must not write, and its group
//   first_step(split), steps(split)         the steps of K that one split takes
//
// An Epilogue has a Storage<C>, load(cta) and a Consumer<C>. An extended one's
// begin(cluster_tile) comes before the mainloop.
template <class MainloopType, class SchedulerType, class EpilogueType>
struct Kernel : MainloopType::Shape {
  using Mainloop = MainloopType;
  using Scheduler = SchedulerType;
  using Epilogue = EpilogueType;
  using Origin = typename Scheduler::Origin;
  using Params = KernelParams<typename Scheduler::Schedule, typename Mainloop::Loads>;
};

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(kSmemAlignment) uint8_t smem[];
  return static_cast<uint8_t*>(__cvta_shared_to_generic(warp_uniform(shared_address(smem))));
}

// Every instruction before the first load adds to a call's time where CTAs cannot start early. So
// three other warps make the barriers while the operands' warp finds its tile. It is one thread in
// each, since lanes that make different barriers take turns, with a fence for each.
template <class C>
__device__ __forceinline__ void make_barriers(const Cta<C>& cta) {
  Header<C>& header = cta.header();
  if (cta.warp > kOperandWarp && cta.warp < 0) {
    if (threadIdx.x == 32) {
      init_each(header.full, C::Mainloop::stage_arrivals(cta));
    } else if (threadIdx.x == 64) {
      init_each(header.empty, C::kWarps * cta.partners());
    } else if (threadIdx.x == 96) {
      header.mainloop.init();
      header.epilogue.init();
      header.partials_full.init(1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
  }
  if (cta.partners() > 1 || cta.cluster.z > 1) cute::cluster_arrive_relaxed();
}

template <class C>
__device__ __forceinline__ void produce(const Cta<C>& cta, bool has_work) {
  if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
  if (cta.warp == kOperandWarp) {
    if (has_work) C::Mainloop::load(cta);
    return;
  }
  if constexpr (C::Scheduler::kStatic) {
    if (cta.warp == kSpareWarp && cute::elect_one_sync()) {
      C::Mainloop::prefetch_rest(cta);
      if (C::kPromoted && cta.params.aligned_output) {
        cute::prefetch_tma_descriptor(&cta.params.chunks);
      }
    }
    __syncwarp();
    cta.wait_for_barriers();
  } else if (cta.warp == kSpareWarp) {
    cta.scheduler.clear_rest(cta);
  }
  if (!has_work) return;
  cta.warp == kVectorWarp ? C::Epilogue::load(cta) : C::Mainloop::assist(cta);
}

template <class C>
__device__ __forceinline__ void consume(const Cta<C>& cta) {
  constexpr bool kSplits = C::kConsumers == 1 && C::Scheduler::kStatic;
  const Owner owner = C::Scheduler::kStatic ? prepare_split_k(cta) : Owner{0, cta.warp};
  typename C::Epilogue::template Consumer<C> epilogue(cta, cta.scratch(owner.scratch));
  typename C::Mainloop::template Consumer<C> mainloop(cta);

  for (int cluster_tile = cta.next_tile(cta.first_tile(), cta.consumer);
       cta.exists(cluster_tile);) {
    typename C::Accumulator acc[C::kAccumulators];
    if constexpr (C::kSharesScales) mainloop.share(epilogue.channel_scales());
    if constexpr (C::kExtended) epilogue.begin(cluster_tile);
    mainloop.run(acc, cluster_tile, [&](int step, int left) { epilogue.keep_pace(step, left); });
    cluster_tile = cta.next_tile(cluster_tile, C::kConsumers);
    if (kSplits && cta.cluster.z > 1 && !reduce_splits(cta, owner, acc)) return;
    if (!epilogue.run(acc, cta.exists(cluster_tile))) return;
  }
  epilogue.finish();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    gemm_kernel(const __grid_constant__ typename C::Params params) {
  if (threadIdx.x == 0) C::Mainloop::template prefetch<C>(params);
  Cta<C> cta{params, shared_memory()};
  make_barriers(cta);
  if constexpr (!C::Scheduler::kStatic) cta.scheduler.prepare(cta);
  const bool has_work = C::Scheduler::kStatic || cta.exists(cta.first_tile());

  if (cta.warp < 0) {
    produce(cta, has_work);
  } else {
    if constexpr (C::Scheduler::kStatic) cta.wait_for_barriers();
    if constexpr (C::kBorrows) cutlass::arch::warpgroup_reg_alloc<C::kRegisters>();
    if (has_work) consume(cta);
  }
}

}  // namespace qgemm
