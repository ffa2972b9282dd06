// What happens to one accumulator on its way out. docs/epilogues.md derives it.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/portable.h"

namespace qgemm {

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

}  // namespace qgemm
