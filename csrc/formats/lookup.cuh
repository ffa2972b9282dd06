// 4-bit codes to E4M3, for FP8 tokens. A table of each code times the scale, rounded, is looked up
// by byte permutes.
//
// A permute picks among 8 bytes, and for a code of 8 or more gives 0 or 255 by the sign of the byte
// that it would have picked. So codes i and i + 8 are given values of one sign: then the exclusive
// or of both halves' answers is the value, if the upper half's negative entries are complemented.
//
//   codes  0-3          4-7              8-11        12-15
//   INT4   0 1 2 3      -4 -3 -2 -1      4 5 6 7     -8 -7 -6 -5
//   E2M1   0 .5 1 1.5   -0 -.5 -1 -1.5   2 3 4 6     -2 -3 -4 -6
//   UINT4  0 2 4 6      8 10 12 14       1 3 5 7     9 11 13 15, each less the zero point
//
// In the last, an odd level that equals the zero point becomes -0, as the one before is negative.
#pragma once

#include <cuda_fp8.h>

#include "formats/decoders.h"
#include "formats/pair.cuh"

namespace qgemm {

template <Element kElement>
struct LookupDecoder {
  using Halves = Pair<__half>;
  static constexpr bool kZeroPoints = kElement == Element::kUint4;
  // -8, or 16 with zero points, times a scale below 2 stays in range.
  static constexpr int kRegisters = 2, kExponent = kZeroPoints ? 3 : 4;
  Halves levels[2];  // a quad's threads each have four; with zero points, the upper half's negated
  uint32_t upper;    // all ones in the threads that have that half
  uint32_t tables[2][4];

  __device__ LookupDecoder() {
    const int t = threadIdx.x % 4;
    const auto level = [&](int i) -> float {
      if (kZeroPoints) return t < 2 ? 8 * t + 2 * i : 15 - 8 * t - 2 * i;
      if (kElement == Element::kInt4) return (t == 0 ? 0 : t == 1 ? -4 : t == 2 ? 4 : -8) + i;
      return (t % 2 ? -1 : 1) * (t < 2 ? 0.5f * i : i < 3 ? i + 2 : 6);
    };
    upper = t < 2 ? 0 : ~0u;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      levels[i] = Halves::saturated(level(2 * i), level(2 * i + 1)) *
                  Halves::power_of_two(kExponent - Halves::kTop);
      // Or they would be worked out again for each table.
      asm volatile("" : "+r"(levels[i].bits), "+r"(upper));
    }
  }

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    Halves scales = from.pair(record), offsets{};
    if constexpr (kZeroPoints) {
      constexpr int kShift = kExponent - Halves::kTop - Halves::kBottom;
      offsets =
          Halves{from.zero_points(record) ^ upper & 0x80008000} * Halves::power_of_two(kShift);
      scales.bits ^= upper & 0x80008000;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto entry = [&](int i) {
        return ((kZeroPoints ? levels[i] - offsets[row] : levels[i]) * scales[row]).native();
      };
      uint32_t own = __nv_fp8x4_e4m3(entry(0), entry(1)).__x;
      own ^= permute_bytes(own, 0, 0xBA98) & upper;
#pragma unroll
      for (int i = 0; i < 4; ++i) tables[row][i] = __shfl_sync(~0u, own, i, 4);
    }
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    const uint32_t (&table)[4] = tables[row];
    return permute_bytes(table[0], table[1], word >> 16 * i) ^
           permute_bytes(table[2], table[3], (word ^ 0x88888888) >> 16 * i);
  }
};

}  // namespace qgemm
