// Two 16-bit floats in one register, and the bit operations that decoders make them with.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace qgemm {

// Unlike __byte_perm, a selector of 8 or more repeats its byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// The low or the high halves of two words, as one.
__device__ __forceinline__ uint32_t lows(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ uint32_t highs(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

// The bits of `chosen` under kMask, and elsewhere those of `other`.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t blend(uint32_t chosen, uint32_t other) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(chosen) : "r"(other), "n"(kMask));
  return chosen;
}

// T is __nv_bfloat16 or __half. Arithmetic keeps denormals, and rounds each operation once.
template <class T>
struct Pair {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  static constexpr int kFractionBits = kHalf ? 10 : 7;
  static constexpr int kTop = kHalf ? 15 : 127;             // the largest exponent
  static constexpr int kBottom = 1 - kTop - kFractionBits;  // that of the least denormal
  using Native = std::conditional_t<kHalf, __half2, __nv_bfloat162>;

  uint32_t bits;

  static __device__ constexpr Pair twice(uint32_t half) { return {half * 0x10001}; }
  static __device__ constexpr Pair power_of_two(int exponent) {
    return twice(exponent > -kTop ? (exponent + kTop) << kFractionBits : 1 << (exponent - kBottom));
  }

  static __device__ __forceinline__ Pair of(Native value) {
    return {reinterpret_cast<uint32_t&>(value)};
  }
  static __device__ __forceinline__ Pair saturated(float low, float high) {
    Pair pair;
    if constexpr (kHalf) {
      asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    }
    return pair;
  }

  __device__ __forceinline__ Native native() const { return reinterpret_cast<const Native&>(bits); }

  // Half `i`, twice. As an operand it costs no instruction.
  __device__ __forceinline__ Pair operator[](int i) const {
    return i ? of({native().y, native().y}) : of({native().x, native().x});
  }
  __device__ __forceinline__ Pair operator*(Pair other) const {
    return of(__hmul2_rn(native(), other.native()));
  }
  __device__ __forceinline__ Pair operator-(Pair other) const {
    return of(__hsub2_rn(native(), other.native()));
  }
  __device__ __forceinline__ Pair multiply_add(Pair factor, Pair addend) const {
    return of(__hfma2(native(), factor.native(), addend.native()));
  }
};

}  // namespace qgemm
