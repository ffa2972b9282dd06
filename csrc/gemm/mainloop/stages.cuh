// A consumer warp's end of the pipeline: it waits for stages, multiplies them and hands them back.
#pragma once

#include "gemm/cta.cuh"

namespace qgemm::tiled {

template <class C>
class Stages {
  static constexpr int kRowBytes = C::kSwapped ? C::kWeightBytes : kStep;
  static constexpr int kStripBytes = C::kSpans * kStripSpanBytes;  // of positions

 public:
  __device__ explicit Stages(const Cta<C>& cta) : cta_(cta) {
    // Lanes below cluster.x tell the CTAs that share this one's weights, and the next few those
    // that share its tokens.
    const dim3 place = cta.place;
    const int other = cta.lane - cta.cluster.x;
    const int partner = other < 0 ? cta.rank(cta.lane, place.y, place.z)
                                  : cta.rank(place.x, other + (other >= place.y), place.z);
    const bool signals = cta.lane < cta.partners();
    partner_empty_ = warp_uniform(signals ? in_cta(partner, cta.header().empty) : 0, cta.lane);

    const uint8_t *tokens = cta.token_tile(0), *weights = cta.weight_tile(0);
    const int first_row = cta.warpgroup() * C::kMmaTiles * kMmaRows;
    rows_ = warp_uniform(tile_handle((C::kSwapped ? weights : tokens) + first_row * kRowBytes));
    columns_ = warp_uniform(tile_handle(C::kSwapped ? tokens : weights));
    if constexpr (C::kSparse) {
      const int strip = cta.strip_row(0) / kStripRows;
      positions_ = warp_uniform(shared_address(cta.position_tile(0)) + strip * kStripBytes +
                                    C::SparseMma::offset_of_lane(cta.lane),
                                cta.lane);
    }
  }

  __device__ __forceinline__ void wait_for_next() const {
    cta_.header().full[next_.stage].wait(next_.parity);
  }

  __device__ __forceinline__ int next() const { return next_.stage; }

  __device__ __forceinline__ int take_next() {
    const int stage = next_.stage;
    next_.advance(cta_.params.stages);
    return stage;
  }

  __device__ __forceinline__ void skip(int steps) {
    const int turns = (next_.stage + steps) / cta_.params.stages;
    next_ = {next_.stage + steps - turns * cta_.params.stages, next_.parity ^ turns & 1};
  }

  // Starts acc = one MMA tile's GEMM, or += if `add`.
  template <int kColumns = C::kWidth>
  __device__ __forceinline__ void multiply(typename C::Accumulator* acc, int stage, int mma_tile,
                                           bool add) const {
    const uint32_t offset = stage * (C::kStageBytes / 16);
    C::template Mma<kColumns>::start(acc, rows_ + (offset + mma_tile * kMmaRows * kStep / 16),
                                     columns_ + offset, add);
  }

  // A sparse tile has one MMA tile a warpgroup. This is the thread's share of its positions.
  __device__ __forceinline__ auto read_positions(int stage) const {
    return C::SparseMma::read(positions_ + stage * C::kStageBytes);
  }

  template <class Positions>
  __device__ __forceinline__ void multiply_sparse(typename C::Accumulator* acc, int stage,
                                                  const Positions& positions, bool add) const {
    const uint32_t offset = stage * (C::kStageBytes / 16);
    C::SparseMma::start(acc, rows_ + offset, columns_ + offset, positions, add);
  }

  __device__ __forceinline__ void release(int stage) const {
    arrive_at(partner_empty_ + stage * sizeof(Barrier), partner_empty_ != 0);
  }

 private:
  const Cta<C>& cta_;
  Cursor next_{0, 0};
  uint32_t partner_empty_, rows_, columns_, positions_;
};

}  // namespace qgemm::tiled
