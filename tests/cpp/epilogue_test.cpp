// The epilogue's arithmetic against wider types.
#include <cmath>
#include <random>

#include "epilogue/arithmetic.h"
#include "expect.h"

using namespace qgemm;

namespace {

void zero_points_come_off_exactly_even_where_their_product_wraps() {
  // Every code is 127 and every weight -128, with zero point 300.
  const int64_t k = 65793, sum = 127 * -128 * k, column_sum = -128 * k;
  EXPECT(300 * column_sum < INT32_MIN);
  EXPECT(remove_zero_point(sum, 300, column_sum) == sum - 300 * column_sum);
  EXPECT(remove_zero_point(-7, kNoZeroPoint, 5) == -12);
  EXPECT(remove_zero_point(-7, 99, kNoColumnSum) == -7);
}

void the_bias_joins_before_the_last_rounding() {
  const float above = 1 + 0x1p-12f;  // its square needs 25 bits
  EXPECT(dequantize(above, above, 1, -1) == 0x1p-11f + 0x1p-24f);
}

void the_channel_scale_is_applied_first() {
  EXPECT(dequantize(0x1p40f, 0x1p100f, 0x1p-100f, kNoBias) == 0x1p40f);
}

void absent_inputs_change_no_bit() {
  EXPECT(std::signbit(dequantize(0, -1, 1, kNoBias)));
  EXPECT(!std::signbit(dequantize(0, kNoScale, kNoScale, kNoBias)));
  EXPECT(dequantize(1e-42f, kNoScale, kNoScale, kNoBias) == 1e-42f);
}

template <Activation kKind>
void matches(double (*exact)(double)) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 4);
  for (int i = 0; i < 10000; ++i) {
    const float x = normal(random);
    EXPECT(std::abs(activate<kKind>(x) - exact(x)) <= 0x1p-22 * std::abs(x), std::to_string(x));
  }
  EXPECT(std::isnan(activate<kKind>(NAN)));
  EXPECT(activate<kKind>(1e30f) == 1e30f);
  EXPECT(activate<kKind>(-1e30f) == 0);
}

}  // namespace

int main() {
  zero_points_come_off_exactly_even_where_their_product_wraps();
  the_bias_joins_before_the_last_rounding();
  the_channel_scale_is_applied_first();
  absent_inputs_change_no_bit();
  matches<Activation::kRelu>([](double x) { return std::fmax(x, 0); });
  matches<Activation::kSilu>([](double x) { return x / (1 + std::exp(-x)); });
  matches<Activation::kGelu>([](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; });
  matches<Activation::kGeluTanh>([](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  });
  return testing::finish();
}
