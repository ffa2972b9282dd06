// The scales of mixed-input weights, from the types that store them to pairs of the tokens' type.
#pragma once

#include "formats/decoders.h"
#include "formats/pair.cuh"

namespace qgemm {

// From the top binade of From to that of T.
template <class T, class From>
__device__ __forceinline__ Pair<T> narrowed(float low, float high) {
  constexpr int kShift = Pair<T>::kTop - Pair<From>::kTop;
  const float factor = __int_as_float(127 + kShift << 23);
  return Pair<T>::saturated(low * factor, high * factor);
}

template <class T, class From>
__device__ __forceinline__ Pair<T> converted(Pair<From> pair) {
  if constexpr (std::is_same_v<From, T>) return pair;
  return narrowed<T, From>(pair.native().x, pair.native().y);
}

// Calls `use(field, pair)`. `field` is an integer of the scales' size, and `pair(first, second)`
// makes one of two such fields. NVFP4's scales are its decoder's business.
template <class T, Element kElement, class Use>
__device__ __forceinline__ void with_scale_type(ScaleType type, Use use) {
  using Other = std::conditional_t<Pair<T>::kHalf, __nv_bfloat16, __half>;
  if (kElement == Element::kE2M1 || (kElement >= Element::kE4M3 && type == ScaleType::kE8M0)) {
    use(uint8_t{},
        [](uint32_t a, uint32_t b) { return converted<T>(Pair<__nv_bfloat16>{lows(a, b) << 7}); });
  } else if (type == (Pair<T>::kHalf ? ScaleType::kFP16 : ScaleType::kBF16)) {
    use(uint16_t{}, [](uint32_t a, uint32_t b) { return Pair<T>{lows(a, b)}; });
  } else if (type == ScaleType::kFP32) {
    use(uint32_t{}, [](uint32_t a, uint32_t b) {
      return narrowed<T, __nv_bfloat16>(__uint_as_float(a), __uint_as_float(b));
    });
  } else {
    use(uint16_t{}, [](uint32_t a, uint32_t b) { return converted<T>(Pair<Other>{lows(a, b)}); });
  }
}

// A channel's scale over 2^kExponent, as three factors. bfloat16 tokens have float32's range, so
// their sum overflows needlessly if decoded weights are larger than true ones. So all of a factor
// below 1 joins the weights, down to a power under which no sum can overflow.
template <int kExponent>
struct ChannelFactors {
  static constexpr int kLeastPower = -48;
  float of_weights, of_sum, last;  // the first two are powers of two

  __device__ __forceinline__ explicit ChannelFactors(float scale) {
    const auto power_of_two = [](int exponent) { return __int_as_float(127 + exponent << 23); };
    const int exponent = int(__float_as_uint(scale) >> 23 & 0xFF) - 127;
    const int early = min(max(exponent - kExponent, kLeastPower), 0);
    const int middle = kExponent < 0 && exponent >= 0 ? -kExponent : 0;  // or `last` may overflow
    of_weights = power_of_two(early), of_sum = power_of_two(middle);
    last = scale * power_of_two(-kExponent - early - middle);
  }
};

}  // namespace qgemm
