// The nodes of the extended trees that CUTLASS lacks: those whose types are set at run time.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "epilogue/arithmetic.h"
#include "formats/floats.cuh"

namespace qgemm::nodes {

namespace fusion = cutlass::epilogue::fusion;
using cutlass::Array;

// `Base`, with arguments that reach the device as they are.
template <class Base, class Given>
struct WithArguments : Base {
  using Arguments = Given;
  using Params = Given;

  template <class Shape>
  static constexpr Params to_underlying_arguments(const Shape&, const Given& given, void*) {
    return given;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Given&) {
    return 0;
  }

  CUTLASS_HOST_DEVICE WithArguments() {}
  CUTLASS_HOST_DEVICE WithArguments(const Given& given, const typename Base::SharedStorage&)
      : given(given) {}

  Given given;
};

struct Presence {
  bool present;
};

// The collective's C, which it loads only if there is one.
template <class T>
struct OptionalSource : WithArguments<fusion::Sm90SrcFetch<T>, Presence> {
  using WithArguments<fusion::Sm90SrcFetch<T>, Presence>::WithArguments;

  __device__ bool is_C_load_needed() const { return this->given.present; }
  __device__ bool is_producer_load_needed() const { return this->given.present; }
};

// Its argument is a function of a fragment of accumulators, and of one from each input.
template <class Function>
struct Map : WithArguments<fusion::Sm90VisitorImpl<>, Function> {
  using WithArguments<fusion::Sm90VisitorImpl<>, Function>::WithArguments;

  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    Function function;

    template <class Accumulators, class... Inputs>
    __device__ __forceinline__ auto visit(const Accumulators& acc, int, int, int,
                                          const Inputs&... inputs) {
      return function(acc, inputs...);
    }
  };

  template <bool, class Args>
  __device__ __forceinline__ Callbacks get_consumer_store_callbacks(const Args&) {
    return {{}, this->given};
  }
};

// Takes 16 bits for those of `type`.
struct Widen {
  Float type;

  template <class Accumulators, class Bits, int kSize>
  __device__ __forceinline__ Array<float, kSize> operator()(const Accumulators&,
                                                            const Array<Bits, kSize>& bits) const {
    if constexpr (sizeof(Bits) == 4) {
      return bits;
    } else {
      Array<float, kSize> values;
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = widen(Bits(bits[i]).raw(), type);
      return values;
    }
  }
};

struct AddBits {
  Float type;
  bool present;

  template <class Accumulators, class Bits, int kSize>
  __device__ __forceinline__ Array<float, kSize> operator()(const Accumulators& acc,
                                                            const Array<float, kSize>& sums,
                                                            const Array<Bits, kSize>& bits) const {
    return present ? cutlass::plus<Array<float, kSize>>{}(sums, Widen{type}(acc, bits)) : sums;
  }
};

// Rounds to `type`, and gives its bits as an Out's. An int32 is the accumulator itself.
template <class Out>
struct Output {
  Float type;
  const float* scale;

  template <class Accumulator, int kSize>
  __device__ __forceinline__ Array<Out, kSize> operator()(const Array<Accumulator, kSize>& acc,
                                                          Array<float, kSize> values) const {
    if (sizeof(Out) == 1 && scale) {
      const Reciprocal reciprocal(*scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = reciprocal.times(values[i]);
    }
    Array<Out, kSize> bits;
    const auto round_to = [&](auto element) {  // CUTLASS's FP8 conversions saturate
      const auto rounded =
          cutlass::NumericArrayConverter<decltype(element), float, kSize>{}(values);
      memcpy(&bits, &rounded, sizeof(bits));
    };
    if constexpr (sizeof(Out) == 4) {
      memcpy(&bits, &acc, sizeof(bits));
      if (type != Float::kInt32) bits = values;
    } else if constexpr (sizeof(Out) == 2) {
      type == Float::kFP16 ? round_to(cutlass::half_t{}) : round_to(cutlass::bfloat16_t{});
    } else {
      type == Float::kE5M2 ? round_to(cutlass::float_e5m2_t{}) : round_to(cutlass::float_e4m3_t{});
    }
    return bits;
  }
};

}  // namespace qgemm::nodes
