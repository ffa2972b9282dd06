// The Epilogue of an extended tile: ScaledEpilogue's, with a Gemm's Extras and any output type.
// Other tiles have no registers or cycles to spare for these.
#pragma once

#include "epilogue/epilogue.cuh"

namespace qgemm {

struct ExtendedEpilogue : ScaledEpilogue {
  template <class C>
  class Consumer {
    static constexpr bool kWritesLater = C::Mainloop::kHasIdleTime;
    // A few tokens' residual waits in registers through the mainloop, which hides its latency.
    static constexpr bool kLoadsEarly = C::kSwapped && C::kWidth <= 32;
    using Values = float[C::kAccumulators];

   public:
    __device__ Consumer(const Cta<C>& cta, uint8_t* scratch)
        : cta_(cta), slot_(reinterpret_cast<uint4*>(scratch)), writer_(cta, scratch) {}

    __device__ __forceinline__ void begin(int cluster_tile) {
      if constexpr (kLoadsEarly) {
        if (!residual_.in_units()) return residual_.skip();
        const typename C::Origin origin = cta_.scheduler.origin_of(cta_, cluster_tile);
        wait_and_hold_successor();
        residual_.start(origin);
      }
    }

    __device__ __forceinline__ void keep_pace(int step, int left) {
      if (kWritesLater) writer_.keep_pace(step, left);
    }

    __device__ __forceinline__ bool run(typename C::Accumulator (&acc)[C::kAccumulators],
                                        bool more_tiles) {
      const Gemm& gemm = cta_.params.gemm;
      Storage<C>& storage = cta_.header().epilogue;
      storage.vectors_full[cta_.consumer + set_.stage].wait(set_.parity);
      const Vectors<C>& vectors = storage.vectors[set_.stage];
      const typename C::Origin origin = vectors.origin;
      if (!kLoadsEarly) residual_.start(origin);

      Values values;
      vectors.remove_zero_points(cta_, acc);
      if (C::kInteger ? gemm.output == Float::kInt32
                      : C::kPromoted && !gemm.epilogue.has_vectors()) {
#pragma unroll
        for (int i = 0; i < C::kAccumulators; ++i) {
          values[i] = C::kInteger ? __uint_as_float(acc[i]) : acc[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < C::kAccumulators; ++i) values[i] = vectors.apply(cta_, acc, i);
      }
      vectors.add_row_bias(cta_, values);
      const float out_scale = vectors.out_scale;
      storage.vectors_empty[set_.stage].arrive();
      set_.advance(C::kVectorSets);

      activate_values(gemm.epilogue.activation, values);
      writer_.wait_for_slots();
      residual_.add_to(values, origin, slot_);
      if (gemm.extras.out_scale) {
        const Reciprocal reciprocal(out_scale);
#pragma unroll
        for (float& value : values) value = reciprocal.times(value);
      }
      if (bytes_of(gemm.output) < 4 && !(kWritesLater && more_tiles)) {
        writer_.write_now([&](int i) { return values[i]; }, origin);
        return !kWritesLater;
      }
      writer_.park(values, origin);
      return true;
    }

    __device__ __forceinline__ void finish() {
      if (kWritesLater) writer_.write_parked();
      writer_.wait_for_slots();
    }

   private:
    const Cta<C>& cta_;
    uint4* const slot_;
    Writer<C> writer_;
    Residual<C> residual_{cta_};
    Cursor set_{0, 0};
  };
};

}  // namespace qgemm
