// Eight neighbouring values of a row: a thread's unit of loading, scaling and storing.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "plan/portable.h"
#include "quantize/quantize.h"

namespace qgemm::quantize {

template <class T>
struct alignas(16) Packet {
  T at[kPacket];

  __device__ __forceinline__ float operator[](int i) const { return float(at[i]); }
};

// kAligned: every packet is whole, and starts on 16 bytes of `x` and on 8 of `codes`.
// Places from `count` on repeat the last value, which leaves the packet's range as it is.
template <class T, bool kAligned>
__device__ __forceinline__ Packet<T> load(const Quantization& job, int row, int column, int count) {
  const T* from = static_cast<const T*>(job.x) + row * job.x_pitch + column;
  Packet<T> packet;
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < sizeof(packet) / 16; ++i) {
      reinterpret_cast<uint4*>(&packet)[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) packet.at[i] = from[min(i, count - 1)];
  }
  return packet;
}

// Unlike fmaxf and fminf, these keep a NaN.
__device__ __forceinline__ float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// These turn four quotients into four codes, rounded to nearest even and saturated.
__device__ __forceinline__ uint32_t encode_e4m3(const float* quotients) {
  return __nv_fp8x4_e4m3(float4{quotients[0], quotients[1], quotients[2], quotients[3]}).__x;
}

// No quotient is NaN, and none overflows int32 with the zero point.
__device__ __forceinline__ uint32_t encode_tame_int8(const float* quotients, int32_t zero_point) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(quotients[i + 1]) + zero_point),
          "r"(__float2int_rn(quotients[i]) + zero_point));
  }
  return word;
}

// As INT8 or E4M3. The reciprocal is off by a rounding at most, and the conversions saturate.
template <class T>
__device__ __forceinline__ uint2 encode_by_reciprocal(const Packet<T>& packet, float scale,
                                                      bool integer) {
  const float factor = __frcp_rn(scale);
  float quotients[kPacket];
#pragma unroll
  for (int i = 0; i < kPacket; ++i) quotients[i] = packet[i] * factor;
  return integer ? uint2{encode_tame_int8(quotients, 0), encode_tame_int8(quotients + 4, 0)}
                 : uint2{encode_e4m3(quotients), encode_e4m3(quotients + 4)};
}

__device__ __forceinline__ uint32_t encode(const Quantization& job, const float* quotients,
                                           int32_t zero_point) {
  if (job.code == Code::kInt8) {
    // Clamping before the zero point is added keeps the sum inside int32.
    const int low = max(-128ll - zero_point, -1ll << 31);
    const int high = min(127ll - zero_point, (1ll << 31) - 1);
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int code = min(max(__float2int_rn(quotients[i]), low), high) + zero_point;
      word |= uint32_t(isnan(quotients[i]) ? 0 : code & 0xFF) << 8 * i;
    }
    return word;
  }
  float at[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    at[i] = smaller(larger(quotients[i], job.rule.lowest), job.rule.highest);
  return job.code == Code::kE4M3 ? encode_e4m3(at)
                                 : __nv_fp8x4_e5m2(float4{at[0], at[1], at[2], at[3]}).__x;
}

template <bool kAligned>
__device__ __forceinline__ void store_codes(const Quantization& job, int row, int column, int count,
                                            uint2 codes) {
  uint8_t* to = static_cast<uint8_t*>(job.codes) + row * job.codes_pitch + column;
  if constexpr (kAligned) {
    __stwb(reinterpret_cast<uint2*>(to), codes);
  } else {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (i < count) to[i] = (i < 4 ? codes.x : codes.y) >> 8 * (i % 4);
    }
  }
}

template <bool kAligned>
__device__ __forceinline__ void store(const Quantization& job, int row, int column, int count,
                                      const float (&quotients)[kPacket], int32_t zero_point) {
  const uint2 codes{encode(job, quotients, zero_point), encode(job, quotients + 4, zero_point)};
  store_codes<kAligned>(job, row, column, count, codes);
}

template <class T>
__device__ __forceinline__ T& at_tile(const Grid<T>& grid, int row, int column) {
  return grid.data[row * grid.row_stride + column * grid.column_stride];
}

}  // namespace qgemm::quantize
