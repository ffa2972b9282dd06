// The dense GEMM at every size, and the same on 2:4 weights. Its split of K is set at launch
// too; kernel.cuh has the rest.
#pragma once

#include "gemm/dense_params.h"
#include "gemm/kernel.cuh"
#include "gemm/mainloop/dense_loader.cuh"

namespace qgemm::dense {

struct Schedule {
  using Params = dense::Params;
  using Origin = Position;

  const Params& params;

  __device__ int stage_arrivals() const { return 1; }
  __device__ int cluster_tiles() const { return params.raster.cluster_tiles(); }

  template <class C>
  __device__ Origin origin_of(const Cta<C>& cta, int cluster_tile) const {
    const Position at = params.raster.at(cluster_tile);
    return {int(at.token * cta.cluster.x + cta.place.x) * C::kTokens,
            int(at.channel * cta.cluster.y + cta.place.y) * C::kChannels};
  }

  __device__ int token_end(Origin) const { return params.gemm.m; }
  __device__ const float* channel_blocks(Origin) const { return params.gemm.channel_blocks.data; }
  __device__ const float* channel_scale(Origin) const { return params.gemm.channel_scale.data; }
  __device__ const void* bias(Origin) const { return params.gemm.bias.data; }
};

template <class C>
__device__ __forceinline__ void run_cta(const Params& params) {
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&params.weights.whole);
    cute::prefetch_tma_descriptor(params.token_shares.whole ? &params.tokens.whole
                                                            : &params.tokens.edge);
    if (C::kSparse) cute::prefetch_tma_descriptor(&params.positions);
  }
  const Cta<C> cta{params, shared_memory()};
  make_barriers(cta);

  if (cta.warp < 0) {
    lend_registers<C>();
    if (cta.warp == kOperandLoader) return load_operands(cta);
    if (cta.warp == kSpareLoader && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.weights.edge);
      cute::prefetch_tma_descriptor(&params.tokens.edge);
      if (C::kPromoted && params.aligned_output) cute::prefetch_tma_descriptor(&params.chunks);
    }
    __syncwarp();
    cta.wait_for_barriers();
    if (cta.warp == kVectorLoader) load_vectors(cta);
    if constexpr (C::kPromoted) {
      if (cta.warp == kScaleLoader) load_block_scales(cta);
    }
  } else {
    cta.wait_for_barriers();
    borrow_registers<C>();
    consume(cta);
  }
}

template <int kIndex, class C = Config<kIndex, Schedule>>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    dense_gemm(const __grid_constant__ Params params) {
  run_cta<C>(params);
}

// Only its name differs, for a profiler to show.
template <int kIndex, class C = Config<kIndex, Schedule>>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    sparse_gemm(const __grid_constant__ Params params) {
  run_cta<C>(params);
}

}  // namespace qgemm::dense
