// The dense product at every size, and the same on 2:4 weights. Its split of K is set at launch
// too; roles.cuh has the rest.
#pragma once

#include "kernels/dense/operands.cuh"
#include "kernels/dense/params.h"
#include "kernels/tiled/roles.cuh"

namespace qgemm::dense {

struct Schedule {
  using Params = dense::Params;
  using Origin = Position;

  const Params& params;

  __device__ int stage_arrivals() const { return 1; }
  __device__ int patches() const { return params.raster.patches(); }

  template <class C>
  __device__ Origin origin_of(const Block<C>& block, int patch) const {
    const Position at = params.raster.at(patch);
    return {int(at.token * block.cluster.x + block.place.x) * C::kTokens,
            int(at.channel * block.cluster.y + block.place.y) * C::kChannels};
  }

  __device__ int token_end(Origin) const { return params.gemm.m; }
  __device__ const float* channel_blocks(Origin) const { return params.gemm.channel_blocks.data; }
  __device__ const float* channel_scale(Origin) const { return params.gemm.channel_scale.data; }
  __device__ const void* bias(Origin) const { return params.gemm.bias.data; }
};

template <class C>
__device__ __forceinline__ void run_block(const Params& params) {
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&params.weights.whole);
    cute::prefetch_tma_descriptor(params.token_shares.whole ? &params.tokens.whole
                                                            : &params.tokens.edge);
    if (C::kSparse) cute::prefetch_tma_descriptor(&params.positions);
  }
  const Block<C> block{params, shared_memory()};
  make_barriers(block);

  if (block.warp < 0) {
    lend_registers<C>();
    if (block.warp == kOperandLoader) return load_operands(block);
    if (block.warp == kSpareLoader && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.weights.edge);
      cute::prefetch_tma_descriptor(&params.tokens.edge);
      if (C::kPromoted && params.aligned_output) cute::prefetch_tma_descriptor(&params.chunks);
    }
    __syncwarp();
    block.wait_for_barriers();
    if (block.warp == kVectorLoader) load_vectors(block);
    if constexpr (C::kPromoted) {
      if (block.warp == kScaleLoader) load_block_scales(block);
    }
  } else {
    block.wait_for_barriers();
    borrow_registers<C>();
    consume(block);
  }
}

template <int kIndex, class C = Config<kIndex, Schedule>>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    dense_gemm(const __grid_constant__ Params params) {
  run_block<C>(params);
}

// Only its name differs, for a profiler to show.
template <int kIndex, class C = Config<kIndex, Schedule>>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    sparse_gemm(const __grid_constant__ Params params) {
  run_block<C>(params);
}

}  // namespace qgemm::dense
