// A stage: the tokens' panels, the weights' tile, and then the positions of sparse weights or the
// scales of mixed-input ones.
#pragma once

#include "gemm/cta.cuh"
#include "sm90/wgmma.cuh"

namespace qgemm {

template <class C>
constexpr int kPositionBytes = C::kSparse ? C::kStepK / kSpan * kStripSpanBytes : 0;  // of a strip

template <class C>
__device__ uint8_t* token_tile(const Cta<C>& cta, int stage) {
  return cta.stage(stage);
}
template <class C>
__device__ uint8_t* weight_tile(const Cta<C>& cta, int stage) {
  return token_tile(cta, stage) + C::kDepth * C::kTokens * kStep;
}
template <class C>
__device__ uint8_t* metadata_tile(const Cta<C>& cta, int stage) {
  return weight_tile(cta, stage) + C::kChannels * C::kWeightBytes;
}

// Where a warpgroup's operands lie, as wgmma's descriptors have it.
template <class C>
class TileHandles {
  template <Operands kMixed>
  using Code = std::conditional_t<
      C::kInteger, int8_t,
      std::conditional_t<C::kOperands == kMixed || C::kOperands == Operands::kE5M2,
                         cutlass::float_e5m2_t, cutlass::float_e4m3_t>>;
  using TokenCode = Code<Operands::kE5M2xE4M3>;
  using WeightCode = Code<Operands::kE4M3xE5M2>;

 public:
  __device__ explicit TileHandles(const Cta<C>& cta) {
    constexpr int kRowBytes = C::kSwapped ? C::kWeightBytes : kStep;
    const uint8_t *tokens = token_tile(cta, 0), *weights = weight_tile(cta, 0);
    const int first_row = cta.warpgroup() * C::kMmaTiles * kMmaRows;
    rows_ = warp_uniform(tile_handle((C::kSwapped ? weights : tokens) + first_row * kRowBytes));
    columns_ = warp_uniform(tile_handle(C::kSwapped ? tokens : weights));
  }

  __device__ __forceinline__ uint32_t rows(int stage, int mma_tile = 0) const {
    return rows_ + (uint32_t(stage * (C::kStageBytes / 16)) + mma_tile * kMmaRows * kStep / 16);
  }
  __device__ __forceinline__ uint32_t columns(int stage) const {
    return columns_ + stage * (C::kStageBytes / 16);
  }

  // Starts one MMA tile's step of K, into `acc`, or onto it if `add`.
  template <int kColumns = C::kWidth>
  __device__ __forceinline__ void multiply(typename C::Accumulator* acc, int stage, int mma_tile,
                                           bool add, int first_column = 0) const {
    using Mma = std::conditional_t<C::kSwapped, Wgmma<WeightCode, TokenCode, kColumns>,
                                   Wgmma<TokenCode, WeightCode, kColumns>>;
    Mma::start(acc, rows(stage, mma_tile), columns(stage) + first_column * kStep / 16, add);
  }

 private:
  uint32_t rows_, columns_;
};

}  // namespace qgemm
