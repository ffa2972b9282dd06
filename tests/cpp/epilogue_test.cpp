// The epilogue's arithmetic against wider types.
#include <cmath>
#include <random>

#include "epilogue/activations.h"
#include "epilogue/arithmetic.h"
#include "expect.h"
#include "moe/gate.h"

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

void a_reciprocal_gives_exact_quotients_and_keeps_infinities() {
  for (float scale : {1.0f, 3.0f, -7.0f, 0x1p-100f, 0x5p90f, 0.1875f, 4093.0f}) {
    const Reciprocal reciprocal(scale);
    for (int tie = -63; tie <= 63; ++tie) EXPECT(reciprocal.times(tie * scale) == tie);
    EXPECT(reciprocal.times(INFINITY) == INFINITY / scale && std::isnan(reciprocal.times(NAN)));
  }
  EXPECT(Reciprocal(0).times(-1) == -INFINITY && Reciprocal(INFINITY).times(1) == 0);
}

template <class Formula>
void matches(double (*exact)(double)) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 4);
  for (int i = 0; i < 10000; ++i) {
    const float x = normal(random);
    EXPECT(std::abs(Formula::apply(x) - exact(x)) <= 0x1p-22 * std::abs(x), std::to_string(x));
  }
  EXPECT(std::isnan(Formula::apply(NAN)));
  EXPECT(Formula::apply(1e30f) == 1e30f);
  EXPECT(Formula::apply(-1e30f) == 0);
}

void every_activation_is_found_by_its_name_and_keeps_a_nan() {
  Activations::for_each([](auto formula, Activation kind) {
    EXPECT(activation_named(name_of(kind), true) == kind, formula.kName);
    EXPECT(activation_named(name_of(kind), false).has_value() == formula.kPointwise, formula.kName);
    const moe::Gate gate{kind};
    EXPECT(std::isnan(gate(NAN, 1)) && std::isnan(gate(1, NAN)), formula.kName);
  });
  EXPECT(!activation_named("", true));
}

void swiglu_oai_clamps_its_gate_from_above_and_its_up_on_both_sides() {
  const double top = 7 / (1 + std::exp(-1.702 * 7));
  EXPECT(std::abs(SwigluOai::gate(50, 50) - top * 8) < 1e-5);
  EXPECT(std::abs(SwigluOai::gate(50, -50) + top * 6) < 1e-5);
  EXPECT(std::abs(SwigluOai::gate(-50, 1)) < 1e-30);
}

}  // namespace

int main() {
  every_activation_is_found_by_its_name_and_keeps_a_nan();
  swiglu_oai_clamps_its_gate_from_above_and_its_up_on_both_sides();
  zero_points_come_off_exactly_even_where_their_product_wraps();
  the_bias_joins_before_the_last_rounding();
  the_channel_scale_is_applied_first();
  absent_inputs_change_no_bit();
  a_reciprocal_gives_exact_quotients_and_keeps_infinities();
  matches<Relu>([](double x) { return std::fmax(x, 0); });
  matches<Silu>([](double x) { return x / (1 + std::exp(-x)); });
  matches<Gelu>([](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; });
  matches<GeluTanh>([](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  });
  return testing::finish();
}
