// MX codes to bfloat16, and the order of K that makes that cheap.
//
// A word of E2M1 codes decodes to the pairs (0, 4), (1, 5), (2, 6) and (3, 7), and the four threads
// that share a row of wgmma's operand each read a chunk of 16 bytes. So wgmma sees K out of order,
// and the tokens are put in the same order. With chunks of L values, in each run of 4 L,
//
//   value  L t + 8 q + 4 i + j   takes place   32 q + 8 j + 2 t + i    (t, j < 4; i < 2; q < L /
//   8).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "plan/mx_tile.h"

namespace qgemm::mx {

constexpr uint32_t kBothExponents = 0x00800080;  // times a byte: that exponent in two bfloat16

// The low or the high halves of two pairs, as one.
__device__ __forceinline__ uint32_t lows(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ uint32_t highs(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

__device__ __forceinline__ void scale_pairs(uint32_t (&pairs)[4], uint32_t factors) {
#pragma unroll
  for (uint32_t& pair : pairs) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
}

// What a scale byte means, twice. Byte 0 is a denormal, and 255 is a NaN: infinity times zero.
__device__ __forceinline__ uint32_t factors_of(uint32_t byte) {
  uint32_t pair = max(byte * kBothExponents, kBothExponents / 2);
  asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
  return pair;
}

// The bits of `chosen` under kMask, and elsewhere those of `other`.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t blend(uint32_t chosen, uint32_t other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(chosen) : "r"(other), "n"(kMask));
  return chosen;
}

// Eight E2M1 codes as four pairs, each 2^-kE2M1Deficit of its value. A code's exponent becomes the
// lowest bits of bfloat16's, so that denormals stay denormals; its sign must move 6 bits further.
constexpr int kE2M1Deficit = 126;

__device__ __forceinline__ void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kKept = 0x81C081C0;
  const uint32_t low = blend<0x00770077>(word, word << 6);
  const uint32_t high = blend<0x01DC01DC>(word >> 6, word);
  pairs[0] = low << 6 & kKept;
  pairs[1] = low << 2 & kKept;
  pairs[2] = high << 4 & kKept;
  pairs[3] = high & kKept;
}

// Codes 2 * half and 2 * half + 1 of a word of FP8.
template <Element kElement>
__device__ __forceinline__ float2 widen_fp8(uint32_t word, int half) {
  if constexpr (kElement == Element::kE5M2) {
    const uint32_t bits = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  }
  uint16_t codes[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes[half], __NV_E4M3));
}

// Two floats that bfloat16 holds exactly.
__device__ __forceinline__ uint32_t pack(float low, float high) {
  return highs(__float_as_uint(low), __float_as_uint(high));
}

// Eight FP8 codes as the same four pairs, at their full value.
template <Element kElement>
__device__ __forceinline__ void spread_fp8(uint32_t first, uint32_t second, uint32_t (&pairs)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 low = widen_fp8<kElement>(first, half), high = widen_fp8<kElement>(second, half);
    pairs[2 * half] = pack(low.x, high.x);
    pairs[2 * half + 1] = pack(low.y, high.y);
  }
}

// Where value `k` of a token lies once it is staged for E2M1 weights.
__device__ __forceinline__ int place_for_e2m1(int k) {
  return (k & ~127) + 32 * (k >> 3 & 3) + 8 * (k & 3) + 2 * (k >> 5 & 3) + (k >> 2 & 1);
}

// The first of the 8 values of K that packet t brings to the places from 32 * `unit`.
__device__ __forceinline__ int source_of(Element element, int unit, int t) {
  const int chunk = step_values(element) / 8;
  return element == Element::kE2M1 ? unit / 4 * 4 * chunk + chunk * t + unit % 4 * 8
                                   : unit / 2 * 4 * chunk + chunk * t + unit % 2 * 8;
}

// The j-th 8 of those places.
__device__ __forceinline__ uint4 reorder(const uint4 (&packets)[4], int j) {
  const auto pair = [&](const uint4& packet) {
    const uint32_t early = j < 2 ? packet.x : packet.y, late = j < 2 ? packet.z : packet.w;
    return j % 2 ? highs(early, late) : lows(early, late);
  };
  return {pair(packets[0]), pair(packets[1]), pair(packets[2]), pair(packets[3])};
}

// Two bfloat16 of one sign whose sum is `whole` to 16 bits, and so exactly if it is a float16. The
// low half of the result has the most.
__device__ __forceinline__ uint32_t halve(float whole) {
  const float most = __uint_as_float(__float_as_uint(whole) & 0xFFFF0000);
  return pack(most, isfinite(whole) ? whole - most : 0.0f);
}

}  // namespace qgemm::mx
