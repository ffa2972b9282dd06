// What happens to one raw sum on its way out. docs/epilogues.md derives it.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/portable.h"

namespace qgemm {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// What stands in for an absent input, and leaves every bit of the result as it is.
constexpr float kNoScale = 1.0f;
constexpr float kNoBias = -0.0f;  // +0 would turn a product of -0 into +0
constexpr int32_t kNoZeroPoint = 1;
constexpr int32_t kNoColumnSum = 0;

// The product may wrap where the difference does not, so this is unsigned.
QGEMM_PORTABLE int32_t remove_zero_point(int32_t sum, int32_t zero_point, int32_t column_sum) {
  return int32_t(uint32_t(sum) - uint32_t(zero_point) * uint32_t(column_sum));
}

QGEMM_PORTABLE float dequantize(float sum, float token_scale, float channel_scale, float bias) {
  return fmaf(token_scale, channel_scale * sum, bias);
}

// x * sigmoid(gate)
QGEMM_PORTABLE float gated(float x, float gate) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1.0f + __expf(-gate));
#else
  return x / (1.0f + std::exp(-gate));
#endif
}

// Each keeps a NaN.
template <Activation kKind>
QGEMM_PORTABLE float activate(float x) {
  constexpr float kRootHalf = 0.70710678f, kTwiceRootTwoOverPi = 1.59576912f, kCubic = 0.044715f;
  if constexpr (kKind == Activation::kRelu) return x < 0.0f ? 0.0f : x;
  if constexpr (kKind == Activation::kGelu) return 0.5f * x * (1.0f + erff(x * kRootHalf));
  if constexpr (kKind == Activation::kSilu) return gated(x, x);
  if constexpr (kKind == Activation::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u)
    return gated(x, x * fmaf(kTwiceRootTwoOverPi * kCubic, x * x, kTwiceRootTwoOverPi));
  }
  return x;
}

}  // namespace qgemm
