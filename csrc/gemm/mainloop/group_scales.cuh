// The scales of mixed-input weights: a stage has a few rows of records, one record for each
// channel. A gated tile has its gates' records in the first half of that space, and its ups' in the
// second.
#pragma once

#include "formats/scales.cuh"
#include "gemm/mainloop/tiles.cuh"
#include "gemm/params.h"

namespace qgemm {

template <class C>
__device__ __forceinline__ int group_scale_bytes(const Cta<C>& cta) {
  if constexpr (C::kMixed) return cta.params.loads.scales.stage_bytes;
  return 0;
}

// One thread starts the loads for the step at `k`. The caller has counted their bytes on `full`.
template <class C>
__device__ __forceinline__ void load_group_scales(const Cta<C>& cta, typename C::Origin origin,
                                                  int k, int stage, uint64_t hint) {
  const int row = k >> cta.params.loads.scales.span_shift, group = C::Scheduler::group(origin);
  const auto load = [&](int channel, int offset) {
    cute::SM90_TMA_LOAD_3D::copy(&cta.params.maps.scales, &cta.header().full[stage].state, hint,
                                 metadata_tile(cta, stage) + offset, channel, row, group);
  };
  if (!cta.gated()) return load(origin.channel, 0);
  load(origin.channel / 2, 0);
  load((origin.channel + cta.params.gemm.n) / 2, C::kScaleBytes / 2);
}

// Asks L2 for those of a dense GEMM.
template <class C>
__device__ __forceinline__ void prefetch_group_scales(const Cta<C>& cta, Position origin, int k) {
  cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&cta.params.maps.scales, origin.channel,
                                         k >> cta.params.loads.scales.span_shift, 0);
}

// A consumer thread's view of them, for its two rows of weights. Scales come as pairs of T.
template <class C, class T>
class StageScales {
  static constexpr DecoderSpec kSpec = kDecoders[C::kDecoderIndex];
  static constexpr Element kElement = kSpec.element;
  static constexpr int kRecords = divide_up(C::kStepK, kSpec.span);
  static constexpr bool kNvfp4 = kElement == Element::kE2M1 && kSpec.span == 64;
  static constexpr int kFields = kElement == Element::kUint4 ? 2 : 1;

 public:
  __device__ explicit StageScales(const Cta<C>& cta) : loads_(cta.params.loads.scales) {
    const int row = (cta.strip_row(0) >> cta.gated()) + cta.lane / 4;
    first_ =
        warp_uniform(shared_address(metadata_tile(cta, 0)) + row * loads_.record_bytes, cta.lane);
  }

  // For bfloat16, a factor for each row, from now on.
  __device__ __forceinline__ void multiply_by(Pair<T> factors) { factors_ = factors; }
  __device__ __forceinline__ Pair<T> factors() const { return factors_; }

  // One branch on the scales' type serves the whole stage, and none stands among its wgmmas.
  __device__ __forceinline__ void open(int stage) {
    base_ = first_ + stage * C::kStageBytes;
    if constexpr (kNvfp4) return;
    with_scale_type<T, kElement>(loads_.type, [&](auto field, auto pair) {
      using Field = decltype(field);
#pragma unroll
      for (int i = 0; i < kRecords; ++i) pairs_[i] = pair(read<Field>(i, 0), read<Field>(i, 1));
    });
  }

  __device__ __forceinline__ Pair<T> pair(int record) const {
    return Pair<T>::kHalf ? pairs_[record] : pairs_[record] * factors_;
  }

  __device__ __forceinline__ uint32_t word(int record, int row) const {
    return read<uint32_t>(record, row);
  }

  __device__ __forceinline__ uint32_t zero_points(int record) const {
    const uint32_t at = base_ + loads_.record_bytes / 2 + loads_.offsets[record];
    return lows(load_shared<uint8_t>(at), load_shared<uint8_t>(at + loads_.second_row));
  }

 private:
  template <class Field>
  __device__ __forceinline__ auto read(int record, int row) const {
    const int second_row = C::kGates ? loads_.second_row : 8 * kFields * sizeof(Field);
    return load_shared<Field>(base_ + loads_.offsets[record] + row * second_row);
  }

  const ScaleLoads& loads_;
  uint32_t first_, base_;  // of the thread's first record, in stage 0 and in the open one
  Pair<T> pairs_[kRecords], factors_{};
};

}  // namespace qgemm
