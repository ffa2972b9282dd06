// Integer codes to 16-bit floats. The low byte of a float that is otherwise zero counts its least
// denormal, so a mask alone turns a code into a float, and the scale's huge exponent brings it
// back.
#pragma once

#include "formats/pair.cuh"

namespace qgemm {

// A word's nibbles as four pairs. The odd ones are 16 times too large, which saves their shifts.
template <class T>
__device__ __forceinline__ Pair<T> nibble_pair(uint32_t word, int i) {
  return {word >> i / 2 * 8 & 0x000F000F << i % 2 * 4};
}

// Codes are stored plus 8. Eight scales are exact, so one fused operation rounds once.
template <class T>
struct Int4Decoder {
  static constexpr int kRegisters = 4, kExponent = Pair<T>::kBottom + Pair<T>::kTop;
  Pair<T> scales[2], offsets;

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    scales[0] = from.pair(record);
    scales[1] = scales[0] * Pair<T>::power_of_two(-4);
    offsets = scales[0] * Pair<T>::twice(0x8000 | 8);
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    return nibble_pair<T>(word, i).multiply_add(scales[i % 2][row], offsets[row]).bits;
  }
};

// A zero point times its scale is not exact, so it is subtracted first.
template <class T>
struct Uint4Decoder {
  static constexpr int kRegisters = 4, kExponent = Int4Decoder<T>::kExponent;
  Pair<T> scales[2], zero_points[2];

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    scales[0] = from.pair(record);
    scales[1] = scales[0] * Pair<T>::power_of_two(-4);
    zero_points[0] = {from.zero_points(record)};
    zero_points[1] = zero_points[0] * Pair<T>::power_of_two(4);
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    return ((nibble_pair<T>(word, i) - zero_points[i % 2][row]) * scales[i % 2][row]).bits;
  }
};

// Codes are stored plus 128.
template <class T>
struct Int8Decoder {
  static constexpr int kRegisters = 2, kExponent = Int4Decoder<T>::kExponent;
  Pair<T> scales, offsets;

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    scales = from.pair(record);
    offsets = scales * Pair<T>::twice(0x8000 | 128);
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    const Pair<T> codes{__byte_perm(word, 0, i ? 0x4342 : 0x4140)};
    return codes.multiply_add(scales[row], offsets[row]).bits;
  }
};

}  // namespace qgemm
