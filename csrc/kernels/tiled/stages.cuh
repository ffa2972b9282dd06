// A consumer warp's end of the pipeline: it waits for stages, multiplies them and hands them back.
#pragma once

#include "kernels/tiled/block.cuh"

namespace qgemm::tiled {

template <class C>
class Stages {
  static constexpr int kRowBytes = C::kSwapped ? C::kWeightBytes : kStep;
  static constexpr int kStripBytes = C::kSpans * kStripSpanBytes;  // of positions

 public:
  __device__ explicit Stages(const Block<C>& block) : block_(block) {
    // Lanes below cluster.x tell the blocks that share this one's weights, and the next few those
    // that share its tokens.
    const dim3 place = block.place;
    const int other = block.lane - block.cluster.x;
    const int partner = other < 0 ? block.rank(block.lane, place.y, place.z)
                                  : block.rank(place.x, other + (other >= place.y), place.z);
    const bool signals = block.lane < block.partners();
    partner_empty_ = settle(signals ? in_block(partner, block.header().empty) : 0, block.lane);

    const uint8_t *tokens = block.token_tile(0), *weights = block.weight_tile(0);
    const int first_row = block.group() * C::kSlabs * kSlabRows;
    rows_ = settle(tile_handle((C::kSwapped ? weights : tokens) + first_row * kRowBytes));
    columns_ = settle(tile_handle(C::kSwapped ? tokens : weights));
    if constexpr (C::kSparse) {
      const int strip = block.strip_row(0) / kStripRows;
      positions_ = settle(shared_address(block.position_tile(0)) + strip * kStripBytes +
                              C::SparseMma::offset_of_lane(block.lane),
                          block.lane);
    }
  }

  __device__ __forceinline__ void wait_for_next() const {
    block_.header().full[next_.stage].wait(next_.parity);
  }

  __device__ __forceinline__ int next() const { return next_.stage; }

  __device__ __forceinline__ int take_next() {
    const int stage = next_.stage;
    next_.advance(block_.params.stages);
    return stage;
  }

  __device__ __forceinline__ void skip(int steps) {
    const int turns = (next_.stage + steps) / block_.params.stages;
    next_ = {next_.stage + steps - turns * block_.params.stages, next_.parity ^ turns & 1};
  }

  // Starts sums = one slab's product, or += if `add`.
  template <int kColumns = C::kWidth>
  __device__ __forceinline__ void multiply(typename C::Sum* sums, int stage, int slab,
                                           bool add) const {
    const uint32_t offset = stage * (C::kStageBytes / 16);
    C::template Mma<kColumns>::start(sums, rows_ + (offset + slab * kSlabRows * kStep / 16),
                                     columns_ + offset, add);
  }

  // A sparse tile has one slab a warpgroup. This is the thread's share of its positions.
  __device__ __forceinline__ auto read_positions(int stage) const {
    return C::SparseMma::read(positions_ + stage * C::kStageBytes);
  }

  template <class Positions>
  __device__ __forceinline__ void multiply_sparse(typename C::Sum* sums, int stage,
                                                  const Positions& positions, bool add) const {
    const uint32_t offset = stage * (C::kStageBytes / 16);
    C::SparseMma::start(sums, rows_ + offset, columns_ + offset, positions, add);
  }

  __device__ __forceinline__ void release(int stage) const {
    arrive_at(partner_empty_ + stage * sizeof(Barrier), partner_empty_ != 0);
  }

 private:
  const Block<C>& block_;
  Cursor next_{0, 0};
  uint32_t partner_empty_, rows_, columns_, positions_;
};

}  // namespace qgemm::tiled
