// Converts a value whose type is known only at run time.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "formats/types.h"

namespace qgemm {

__device__ __forceinline__ float widen(uint16_t bits, Float type) {
  return type == Float::kBF16 ? __uint_as_float(bits << 16) : float(__ushort_as_half(bits));
}

// Two FP8 codes, the first in the low byte. They saturate, and keep a NaN.
__device__ __forceinline__ uint16_t round_to_codes(float first, float second, Float type) {
  return type == Float::kE4M3
             ? __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3)
             : __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
}

__device__ __forceinline__ float read_float(const void* data, int64_t at, Float type) {
  if (type == Float::kFP32) return static_cast<const float*>(data)[at];
  return widen(static_cast<const uint16_t*>(data)[at], type);
}

}  // namespace qgemm
