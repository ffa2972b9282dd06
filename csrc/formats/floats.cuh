// Reads a value whose type is known only at run time.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "formats/types.h"

namespace qgemm {

__device__ __forceinline__ float read_float(const void* data, int64_t at, Float type) {
  if (type == Float::kFP32) return static_cast<const float*>(data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(data)[at];
  return type == Float::kBF16 ? __uint_as_float(bits << 16) : float(__ushort_as_half(bits));
}

}  // namespace qgemm
