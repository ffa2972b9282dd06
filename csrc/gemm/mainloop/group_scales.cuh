// The scales of mixed-input weights: a stage has a few rows of records, one record for each
// channel. A gated tile has its gates' records in the first half of that space, and its ups' in the
// second.
#pragma once

#include "formats/pair.cuh"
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

// A consumer thread's view of them, for its two rows of weights. Scales come as pairs of T.
template <class C, class T>
class StageScales {
  static constexpr DecoderSpec kSpec = kDecoders[C::kDecoderIndex];
  static constexpr Element kElement = kSpec.element;
  static constexpr int kRecords = divide_up(C::kStepK, kSpec.span);
  static constexpr bool kNvfp4 = kElement == Element::kE2M1 && kSpec.span == 64;
  static constexpr bool kAlwaysMx = kElement == Element::kE2M1,
                        kMayBeMx = kElement >= Element::kE4M3;
  static constexpr int kFields = kElement == Element::kUint4 ? 2 : 1;

 public:
  __device__ explicit StageScales(const Cta<C>& cta) : loads_(cta.params.loads.scales) {
    const int row = (cta.strip_row(0) >> cta.gated()) + cta.lane / 4;
    first_ =
        warp_uniform(shared_address(metadata_tile(cta, 0)) + row * loads_.record_bytes, cta.lane);
  }

  // One branch on the scales' type serves the whole stage, and none stands among its wgmmas.
  __device__ __forceinline__ void open(int stage) {
    base_ = first_ + stage * C::kStageBytes;
    if constexpr (kNvfp4) return;
    if (kAlwaysMx || (kMayBeMx && loads_.type == ScaleType::kE8M0)) {
      each([&](int i) { return converted(Pair<__nv_bfloat16>{both<uint8_t>(i) << 7}); });
    } else if (loads_.type == (Pair<T>::kHalf ? ScaleType::kFP16 : ScaleType::kBF16)) {
      each([&](int i) { return Pair<T>{both<uint16_t>(i)}; });
    } else if (loads_.type == ScaleType::kFP32) {
      each([&](int i) { return narrowed<__nv_bfloat16>(read<float>(i, 0), read<float>(i, 1)); });
    } else {
      using Other = std::conditional_t<Pair<T>::kHalf, __nv_bfloat16, __half>;
      each([&](int i) { return converted(Pair<Other>{both<uint16_t>(i)}); });
    }
  }

  __device__ __forceinline__ Pair<T> pair(int record) const { return pairs_[record]; }

  __device__ __forceinline__ uint32_t word(int record, int row) const {
    return read<uint32_t>(record, row);
  }

  __device__ __forceinline__ uint32_t zero_points(int record) const {
    const uint32_t at = base_ + loads_.record_bytes / 2 + loads_.offsets[record];
    return lows(load_shared<uint8_t>(at), load_shared<uint8_t>(at + loads_.second_row));
  }

 private:
  template <class Read>
  __device__ __forceinline__ void each(Read read) {
#pragma unroll
    for (int i = 0; i < kRecords; ++i) pairs_[i] = read(i);
  }

  template <class Field>
  __device__ __forceinline__ auto read(int record, int row) const {
    const int second_row = C::kGates ? loads_.second_row : 8 * kFields * sizeof(Field);
    return load_shared<Field>(base_ + loads_.offsets[record] + row * second_row);
  }

  template <class Field>
  __device__ __forceinline__ uint32_t both(int record) const {
    return lows(read<Field>(record, 0), read<Field>(record, 1));
  }

  // From the top binade of From to that of T.
  template <class From>
  static __device__ __forceinline__ Pair<T> narrowed(float low, float high) {
    constexpr int kShift = Pair<T>::kTop - Pair<From>::kTop;
    const float factor = __int_as_float(127 + kShift << 23);
    return Pair<T>::saturated(low * factor, high * factor);
  }

  template <class From>
  static __device__ __forceinline__ Pair<T> converted(Pair<From> pair) {
    if constexpr (std::is_same_v<From, T>) return pair;
    return narrowed<From>(pair.native().x, pair.native().y);
  }

  const ScaleLoads& loads_;
  uint32_t first_, base_;  // of the thread's first record, in stage 0 and in the open one
  Pair<T> pairs_[kRecords];
};

}  // namespace qgemm
