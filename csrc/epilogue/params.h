// An epilogue's inputs. visitor.cuh loads and applies them.
#pragma once

#include <cstdint>

#include "epilogue/activations.h"
#include "formats/types.h"

namespace qgemm {

// Strides count elements. A stride of 0 repeats one value; null data is absent.
template <class T>
struct Vector {
  const T* data = nullptr;
  int64_t stride = 0;
  int64_t group_stride = 0;  // from one group's channels to the next's
};

struct EpilogueParams {
  Vector<float> token_scale, channel_scale;
  Vector<int32_t> zero_point, column_sum;
  Vector<void> bias;
  Float bias_type = Float::kFP32;
  Activation activation = Activation::kNone;  // in a grouped GEMM, it takes an extended tile
  // Whether the output has n / 2 columns: SiLU of the first half of the channels, times the second
  // half. It needs a tile that `gates`, and an aligned output: 16-bit unless that `requantizes`.
  bool gated = false;

  QGEMM_PORTABLE bool has_vectors() const {
    return token_scale.data || channel_scale.data || bias.data;
  }

  // Whether cutlass/trees.cuh can compute it.
  bool is_plain(Float output) const {
    const int64_t strides = token_scale.stride | channel_scale.stride | zero_point.stride |
                            column_sum.stride | bias.stride;
    return activation == Activation::kNone && (!bias.data || bias_type == output) && strides <= 1;
  }
};

// The shared memory that the vectors of one tile take.
constexpr int vector_bytes(int tokens, int channels, bool zero_points, bool extended) {
  return 4 * (tokens + 2 * channels + (zero_points ? tokens + channels : 2) +
              (extended ? tokens + 4 : 0));
}

}  // namespace qgemm
