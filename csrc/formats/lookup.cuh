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
#pragma once

#include <cuda_fp8.h>

#include "formats/decoders.h"
#include "formats/pair.cuh"

namespace qgemm {

template <Element kElement>
struct LookupDecoder {
  using Halves = Pair<__half>;
  static constexpr int kRegisters = 2, kExponent = 4;  // -8 times a scale below 2 stays in range
  Halves levels[2];                                    // a quad's threads each have four
  uint32_t tables[2][4], signs[2];

  __device__ LookupDecoder() {
    const int t = threadIdx.x % 4;
    const auto level = [&](int i) -> float {
      if (kElement == Element::kInt4) return (t == 0 ? 0 : t == 1 ? -4 : t == 2 ? 4 : -8) + i;
      return (t % 2 ? -1 : 1) * (t < 2 ? 0.5f * i : i < 3 ? i + 2 : 6);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      levels[i] = Halves::saturated(level(2 * i), level(2 * i + 1)) *
                  Halves::power_of_two(kExponent - Halves::kTop);
      asm volatile("" : "+r"(levels[i].bits));  // or it would be worked out again for each table
    }
  }

  template <class Scales>
  __device__ __forceinline__ void take(const Scales& from, int record) {
    const Halves scales = from.pair(record), sizes{scales.bits & 0x7FFF7FFF};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const __nv_fp8x4_e4m3 entries((levels[0] * sizes[row]).native(),
                                    (levels[1] * sizes[row]).native());
      const uint32_t own = entries.__x ^ (threadIdx.x % 4 == 3 ? ~0u : 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) tables[row][i] = __shfl_sync(~0u, own, i, 4);
      signs[row] = kElement == Element::kInt4
                       ? __byte_perm(scales.bits & 0x80008000, 0, row ? 0x3333 : 0x1111)
                       : 0;
    }
  }

  __device__ __forceinline__ uint32_t decode(uint32_t word, int row, int, int i) const {
    const uint32_t (&table)[4] = tables[row];
    return permute_bytes(table[0], table[1], word >> 16 * i) ^
           permute_bytes(table[2], table[3], (word ^ 0x88888888) >> 16 * i) ^ signs[row];
  }
};

}  // namespace qgemm
