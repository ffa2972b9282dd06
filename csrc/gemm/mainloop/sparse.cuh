// The mainloop for 2:4 weights. As in FastAccum, the sums stay in the tensor cores' accumulators.
#pragma once

#include "gemm/mainloop/dense_loader.cuh"
#include "gemm/mainloop/fast_accum.cuh"
#include "sm90/sparse_wgmma.cuh"

namespace qgemm {

template <class Shape>
struct Sparse : FastAccum<Shape, DenseLoader> {
  template <class C>
  class Consumer {
    static_assert(C::kMmaTiles == 1 && C::kConsumers == 1);
    using Mma = SparseWgmma<C::kOperands, C::kWidth, C::kDepth>;

   public:
    __device__ explicit Consumer(const Cta<C>& cta) : cta_(cta), stages_(cta), tiles_(cta) {
      const int strip = cta.strip_row(0) / kStripRows;
      positions_ = warp_uniform(shared_address(metadata_tile(cta, 0)) + strip * kPositionBytes<C> +
                                    Mma::offset_of_lane(cta.lane),
                                cta.lane);
    }

    template <class Meanwhile>
    __device__ __forceinline__ void run(typename C::Accumulator (&acc)[C::kAccumulators],
                                        int cluster_tile, Meanwhile meanwhile) {
      accumulate(cta_, stages_, acc, cluster_tile, meanwhile, [&](int stage, bool add) {
        const auto positions = Mma::read(positions_ + stage * C::kStageBytes);
        cute::warpgroup_arrive();
        Mma::start(acc, tiles_.rows(stage), tiles_.columns(stage), positions, add);
      });
    }

   private:
    const Cta<C>& cta_;
    StageConsumer<C> stages_;
    TileHandles<C> tiles_;
    uint32_t positions_;  // the shared address of this thread's, in stage 0
  };
};

}  // namespace qgemm
