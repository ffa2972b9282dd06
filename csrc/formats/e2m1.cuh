// E2M1 codes to 16-bit floats, under MXFP4's scales or NVFP4's.
#pragma once

#include "formats/pair.cuh"

namespace qgemm {

// Codes i and i + 4 of a word, each times 2^(1 - kTop). A code's exponent becomes the lowest bits
// of T's, so that denormals stay denormals. Its sign has further to go, so signs move first.
template <class T>
__device__ __forceinline__ Pair<T> e2m1_pair(uint32_t word, int i) {
  if constexpr (Pair<T>::kHalf) {
    const uint32_t even = blend<0x07070707>(word, word << 3),
                   odd = blend<0x0E0E0E0E>(word >> 3, word);
    return {(i % 2 ? odd << (i == 1 ? 8 : 0) : even << (i == 0 ? 9 : 1)) & 0x8E008E00};
  } else {
    const uint32_t low = blend<0x00770077>(word, word << 6),
                   high = blend<0x01DC01DC>(word >> 6, word);
    return {(i < 2 ? low << (i == 0 ? 6 : 2) : high << (i == 2 ? 4 : 0)) & 0x81C081C0};
  }
}

template <class T>
struct Mxfp4Decoder {
  static constexpr int kRegisters = 4, kExponent = 1;
  Pair<T> scales;

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    scales = from.pair(record);
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    return (e2m1_pair<T>(word, i) * scales[row]).bits;
  }
};

// A record has the E4M3 scales of four runs of 16 values, in the order 0, 2, 1, 3. They are not
// normalized, as T holds all their range. Where one is negative, its codes' signs are flipped.
template <class T>
struct Nvfp4Decoder {
  static constexpr bool kHalf = Pair<T>::kHalf;
  static constexpr int kRegisters = 4, kExponent = kHalf ? -7 : -9;
  Pair<T> scales[2][2];  // of each row, for each word

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    constexpr int kPlace = Pair<T>::kFractionBits - 3;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t bytes = from.word(record, row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pair<T>& pair = scales[row][i];
        pair = {(i ? bytes >> (8 - kPlace) : bytes << kPlace) & 0x007F007F << kPlace};
        pair = pair * Pair<T>::power_of_two(Pair<T>::kTop);
        if constexpr (!kHalf) pair = pair * (from.factors() * Pair<T>::power_of_two(110))[row];
      }
    }
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int place, int i) const {
    return (e2m1_pair<T>(word, i) * scales[row][place][i / 2]).bits;
  }
};

}  // namespace qgemm
