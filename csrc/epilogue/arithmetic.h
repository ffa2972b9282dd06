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

// Divides by a scale in two instructions. A quotient that float32 holds comes out exactly, so FP8's
// ties round as they should. Both parts have one sign, so an infinity stays one.
class Reciprocal {
 public:
  QGEMM_PORTABLE explicit Reciprocal(float scale) {
    constexpr float kJustUnderOne = 1 - 0x1p-21f;  // by more than the division's error
#ifdef __CUDA_ARCH__
    high_ = __fdividef(kJustUnderOne, scale);
#else
    high_ = kJustUnderOne / scale;
#endif
    low_ = high_ * fmaxf(fmaf(-high_, scale, 1.0f), 0x1p-30f);  // no NaN from 0 or an infinity
  }

  QGEMM_PORTABLE float times(float value) const { return fmaf(value, high_, value * low_); }

 private:
  float high_, low_;
};

}  // namespace qgemm
