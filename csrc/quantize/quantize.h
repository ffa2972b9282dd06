// The quantizers, as raw pointers. Python's ScaleRule states their arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/types.h"

namespace qgemm {

enum class Code { kE4M3, kE5M2, kInt8 };

struct ScaleRule {
  float lowest, highest, least_amax, least_scale;
  bool power_of_two, span_zero, truncates = false;
};

// One value for each tile. Strides count elements.
template <class T>
struct Grid {
  T* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
};

struct Quantization {
  int m, k;  // each at least 1
  const void* x;
  int64_t x_pitch;  // between rows, in elements; a row's own are adjacent
  Float x_type;
  void* codes;
  int64_t codes_pitch;
  Code code;

  int tile_rows, tile_columns;  // share a scale; the last tiles may be ragged
  Grid<float> scales;
  Grid<int32_t> zero_points;
  ScaleRule rule;
  const float* amax_bound = nullptr;
};

// Reads the scales and zero points, and multiplies by the reciprocal.
void quantize_static(const Quantization& job, cudaStream_t stream);

// Writes one scale for the whole tensor, and multiplies by its reciprocal.
void quantize_tensor(const Quantization& job, cudaStream_t stream);

// Writes each tile's scale and zero point, and divides.
void quantize_tiles(const Quantization& job, cudaStream_t stream);

// The values that a thread loads at once.
constexpr int kPacket = 8;

// Whether each row starts on a whole packet.
inline bool has_packets(const void* data, int64_t pitch, int value_bytes) {
  return reinterpret_cast<uintptr_t>(data) % (kPacket * value_bytes) == 0 && pitch % kPacket == 0;
}

}  // namespace qgemm
