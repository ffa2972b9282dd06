// The Epilogue of most Kernels: from a tile's accumulators to global memory.
#pragma once

#include "epilogue/requantize.cuh"
#include "epilogue/residual.cuh"
#include "epilogue/visitor.cuh"
#include "epilogue/writer.cuh"

namespace qgemm {

struct ScaledEpilogue {
  template <class C>
  struct Storage {
    Vectors<C> vectors[C::kVectorSets];
    Barrier vectors_full[C::kConsumers * C::kVectorSets], vectors_empty[C::kVectorSets];

    __device__ void init() {
      init_each(vectors_full, 2 * 32);  // a lane's plain stores, and again as its copies land
      init_each(vectors_empty, 32 * C::kWarps);
    }
  };

  template <class C>
  static __device__ __forceinline__ void load(const Cta<C>& cta) {
    Storage<C>& storage = cta.header().epilogue;
    unsigned tile = 0;
    cta.for_each_tile([&](typename C::Origin origin) {
      const int set = tile % C::kVectorSets;
      wait_for_predecessor();
      storage.vectors_empty[set].wait(tile / C::kVectorSets & 1 ^ 1);
      storage.vectors[set].load(cta, origin, tile < C::kVectorSets);
      Barrier& full = storage.vectors_full[tile % (C::kConsumers * C::kVectorSets)];
      full.arrive_after_copies();
      full.arrive();
      if constexpr (C::kExtended) prefetch_residual(cta, origin);
      ++tile;
    });
    wait_for_copies();
  }

  template <class C>
  class Consumer {
    static constexpr bool kWritesLater = C::Mainloop::kHasIdleTime;

   public:
    __device__ Consumer(const Cta<C>& cta, uint8_t* scratch) : cta_(cta), writer_(cta, scratch) {}

    // Writes some of the tile before. None of it remains once no step is `left`.
    __device__ __forceinline__ void keep_pace(int step, int left) {
      if (kWritesLater) writer_.keep_pace(step, left);
      if constexpr (C::kTile.takes_turns()) writer_.give_in_turn(step);
    }

    // Of the coming tile, from that of the thread's first accumulator on. They may be changed.
    __device__ __forceinline__ float* channel_scales() const {
      Storage<C>& storage = cta_.header().epilogue;
      storage.vectors_full[cta_.consumer + set_.stage].wait(set_.parity);
      return storage.vectors[set_.stage].channel_scale + cta_.first_accumulator().channel;
    }

    // Returns false if the warp has nothing more to do, not even `finish`.
    __device__ __forceinline__ bool run(typename C::Accumulator (&acc)[C::kAccumulators],
                                        bool more_tiles) {
      const EpilogueParams& params = cta_.params.gemm.epilogue;
      Storage<C>& storage = cta_.header().epilogue;
      storage.vectors_full[cta_.consumer + set_.stage].wait(set_.parity);
      const Vectors<C>& vectors = storage.vectors[set_.stage];
      const typename C::Origin origin = vectors.origin;
      vectors.remove_zero_points(cta_, acc);
      if constexpr (C::kPromoted) {
        if (params.has_vectors()) {
#pragma unroll
          for (int i = 0; i < C::kAccumulators; ++i) acc[i] = vectors.apply(cta_, acc, i);
        }
      }
      if constexpr (C::kTile.requantizes()) {
        if (cta_.gated()) {
          storage.vectors_empty[set_.stage].arrive_as_warp();
          set_.advance(C::kVectorSets);
          write_requantized(cta_, acc, origin);
          return true;
        }
      }
      const auto value = [&](int i) {
        return C::kPromoted ? float(acc[i]) : vectors.apply(cta_, acc, i);
      };

      if (usual_output_ && !(kWritesLater && more_tiles)) {
        writer_.write_now(value, origin, more_tiles);
        if (kWritesLater) return false;
        storage.vectors_empty[set_.stage].arrive_as_warp();
      } else {
        float values[C::kAccumulators];
#pragma unroll
        for (int i = 0; i < C::kAccumulators; ++i) values[i] = value(i);
        storage.vectors_empty[set_.stage].arrive();
        if constexpr (!C::kGrouped) activate_values(params.activation, values);
        writer_.park(values, origin);
        if (!kWritesLater) writer_.write_parked();
      }
      set_.advance(C::kVectorSets);
      return true;
    }

    __device__ __forceinline__ void finish() {
      if (kWritesLater) writer_.write_parked();
      writer_.wait_for_slots();
    }

   private:
    const Cta<C>& cta_;
    Writer<C> writer_;
    const bool usual_output_ =
        warp_uniform(cta_.params.gemm.output != Float::kFP32 &&
                     cta_.params.gemm.epilogue.activation == Activation::kNone && !cta_.gated());
    Cursor set_{0, 0};
  };
};

}  // namespace qgemm
