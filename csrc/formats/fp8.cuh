// FP8 codes to 16-bit floats.
#pragma once

#include <cuda_fp8.h>

#include "formats/decoders.h"
#include "formats/pair.cuh"

namespace qgemm {

// Codes 2 i and 2 i + 1 of a word, exactly, and NaNs too.
template <class T, Element kElement>
__device__ __forceinline__ Pair<T> fp8_pair(uint32_t word, int i) {
  Pair<__half> halves{__byte_perm(word, 0, i ? 0x3424 : 0x1404)};
  if constexpr (kElement == Element::kE4M3) {
    uint16_t codes[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));
    halves = Pair<__half>::of(__nv_cvt_fp8x2_to_halfraw2(codes[i], __NV_E4M3));
  }
  if constexpr (Pair<T>::kHalf) {
    return halves;
  } else {
    const float2 values = __half22float2(halves.native());
    return {highs(__float_as_uint(values.x), __float_as_uint(values.y))};
  }
}

template <class T, Element kElement>
struct Fp8Decoder {
  // The largest that leaves the largest code finite in float16.
  static constexpr int kRegisters = 2, kExponent = kElement == Element::kE4M3 ? 6 : -1;
  Pair<T> scales;

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    scales = from.pair(record) * Pair<T>::power_of_two(kExponent - Pair<T>::kTop);
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    return (fp8_pair<T, kElement>(word, i) * scales[row]).bits;
  }
};

}  // namespace qgemm
