// Every epilogue input and result type, batches and masked groups, against arithmetic on the host:
// on each extended kernel, each EVT tree and each grouped kernel, under every schedule.
#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "expect.h"
#include "gemm/launch.h"
#include "operands.h"
#include "plan/catalogue.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

using Bytes = std::vector<uint8_t>;
constexpr uint8_t kPoison = 0xFF;  // a NaN of every float type
// Some quotients are ties, and some are past E4M3's range.
constexpr float kOutScale = 3.0f / 32;

struct Case {
  const char* name;
  Float output;
  std::optional<Float> bias, row_bias, residual;
  bool scaled = true, zero_points = false, relu = false, in_place = false;
};

constexpr Float kBF16 = Float::kBF16, kFP16 = Float::kFP16, kFP32 = Float::kFP32;
const Case kCases[] = {
    {"bf16", kBF16, kBF16, {}, {}},
    {"fp16", kFP16, kFP16, {}, {}},
    {"fp32", kFP32, kFP32, {}, {}},
    {"unscaled", kBF16, {}, {}, {}, false},
    {"bf16 zero points", kBF16, kBF16, {}, {}, true, true},
    {"fp16 zero points", kFP16, {}, {}, {}, true, true},
    {"fp32 zero points", kFP32, kFP32, {}, {}, true, true},
    {"row bias", kBF16, {}, kFP16, {}},
    {"residual", kBF16, kFP16, kBF16, kBF16, true, true},
    {"in place", kFP16, {}, {}, kFP16, true, false, false, true},
    {"fp32 in place", kFP32, kFP32, kFP32, kFP32, true, false, false, true},
    {"relu first", kFP32, kBF16, kFP32, kBF16, true, false, true},
    {"e4m3", Float::kE4M3, kBF16, kBF16, kBF16},
    {"e5m2", Float::kE5M2, {}, {}, {}, false},
    {"int32", Float::kInt32, {}, {}, {}, false},
    {"int32 zero points", Float::kInt32, {}, {}, {}, false, true},
};

struct Shape {
  int groups;  // 0 for a dense GEMM
  int m, n, k;
  std::vector<int> counts = {};
  bool column_major = false;  // a group's block scales
};

// Each is -1, 0 or 1.
Bytes floats_of(const std::vector<int>& values, Float type) {
  const uint32_t one = type == kBF16 ? 0x3F80 : type == kFP16 ? 0x3C00 : 0x3F800000;
  const int size = bytes_of(type);
  Bytes bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = (values[i] ? one : 0) | uint32_t(values[i] < 0) << (8 * size - 1);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

struct Fp8 {
  int fraction_bits, least_exponent;
  double largest;

  explicit Fp8(Float type) {
    const bool e4m3 = type == Float::kE4M3;
    fraction_bits = e4m3 ? 3 : 2, least_exponent = e4m3 ? -6 : -14, largest = e4m3 ? 448 : 57344;
  }

  double nearest(double value) const {
    const int last = std::max(std::ilogb(value), least_exponent) - fraction_bits;
    return std::clamp(std::ldexp(std::nearbyint(std::ldexp(value, -last)), last), -largest,
                      largest);
  }

  double value_of(uint8_t code) const {
    const int unit = 1 << fraction_bits, field = (code & 127) / unit;
    const double size = std::ldexp(code % unit + (field ? unit : 0),
                                   std::max(field - 1, 0) + least_exponent - fraction_bits);
    return code & 128 ? -size : size;
  }
};

double result_at(const uint8_t* at, Float type) {
  if (is_fp8(type)) return Fp8(type).value_of(*at);
  if (type != Float::kInt32) return decode(at, type);
  int32_t sum;
  std::memcpy(&sum, at, sizeof(sum));
  return sum;
}

// One kernel's operands, and their sums with any block scales applied.
class Trial {
 public:
  Trial(int index, const Shape& shape)
      : index_(index), kernel_(kCatalogue[index]), shape_(shape), sums_(rows_ * shape.n) {
    const int n = shape.n, k = shape.k;
    for (int i = 0; i < rows_ * n; ++i) {
      const int row = i / n, group = row / shape.m, channel = i % n;
      const int *a = &a_[row * k], *b = &b_[(group * n + channel) * k];
      for (int step = 0; step < steps_; ++step) {
        int sum = 0;
        for (int at = step * kStep; at < std::min(k, (step + 1) * kStep); ++at)
          sum += a[at] * b[at];
        const int token = shape.column_major ? (group * steps_ + step) * shape.m + row % shape.m
                                             : row * steps_ + step;
        const int block = (group * runs_ + channel / kScaleBlock) * steps_ + step;
        sums_[i] += kernel_.tile.promoted ? sum * a_blocks_[token] * b_blocks_[block] : sum;
      }
    }
  }

  // Returns whether the kernel serves the case.
  bool verify(const Case& each) const {
    const bool integer = kernel_.operands == Operands::kInt8;
    if (!integer && each.output == Float::kInt32) return false;
    const int n = shape_.n, pitch = n + 16, size = bytes_of(each.output);
    const bool shifted = each.zero_points && integer;
    const std::vector<int> bias = signs(groups_ * n), column_sums = signs(groups_ * n),
                           row_bias = signs(rows_), zero_points = signs(rows_),
                           residual = signs(rows_ * pitch);
    const auto a_scales = ones_and_minus_ones(rows_), b_scales = ones_and_minus_ones(groups_ * n);
    const auto upload = [](const std::vector<int>& values, std::optional<Float> type) {
      return Buffer(floats_of(values, type.value_or(kFP32)));
    };
    const Bytes before =
        each.in_place ? floats_of(residual, each.output) : Bytes(rows_ * pitch * size, kPoison);
    const Buffer out(before), biases = upload(bias, each.bias),
                              row_biases = upload(row_bias, each.row_bias),
                              residuals = upload(residual, each.residual);
    const Buffer token_scales(a_scales), channel_scales(b_scales), scale(std::vector{kOutScale});
    const Buffer sums(column_sums), shifts(zero_points);

    GroupedGemm grouped = bare({out.data, pitch}, each.output);
    EpilogueParams& epilogue = grouped.gemm.epilogue;
    Extras& extras = grouped.gemm.extras;
    if (each.scaled) {
      epilogue.token_scale = {token_scales.data, 1};
      epilogue.channel_scale = {channel_scales.data, 1, n};
    }
    if (shifted) epilogue.zero_point = {shifts.data, 1}, epilogue.column_sum = {sums.data, 1, n};
    if (each.bias) epilogue.bias = {biases.data, 1, n}, epilogue.bias_type = *each.bias;
    if (each.relu) epilogue.activation = *activation_named("relu", false);
    if (each.row_bias)
      extras.row_bias = {row_biases.data, 1}, extras.row_bias_type = *each.row_bias;
    if (each.residual) {
      extras.residual = {each.in_place ? out.data : residuals.data, pitch};
      extras.residual_type = *each.residual;
    }
    if (is_fp8(each.output)) extras.out_scale = scale.data;

    const auto expected = [&](int row, int column) {
      const int channel = row / shape_.m * n + column;
      double value = sums_[row * n + column];
      if (shifted) value -= zero_points[row] * column_sums[channel];
      if (each.scaled) value *= a_scales[row] * b_scales[channel];
      value += (each.bias ? bias[channel] : 0) + (each.row_bias ? row_bias[row] : 0);
      if (each.relu) value = std::max(value, 0.0);
      if (each.residual) value += residual[row * pitch + column];
      return is_fp8(each.output) ? Fp8(each.output).nearest(value / kOutScale) : value;
    };
    const auto count_wrong = [&](const Bytes& result) {
      int wrong = 0;
      for (int i = 0; i < rows_ * pitch; ++i) {
        const int row = i / pitch, column = i % pitch;
        const bool masked =
            !shape_.counts.empty() && row % shape_.m >= shape_.counts[row / shape_.m];
        wrong += column >= n || masked
                     ? std::memcmp(&result[i * size], &before[i * size], size) != 0
                     : result_at(&result[i * size], each.output) != expected(row, column);
      }
      return wrong;
    };

    const Problem problem = shape_.groups ? problem_of(grouped) : problem_of(grouped.gemm);
    const std::vector<Plan> plans = candidates(problem, current_context().device, {index_});
    if (kernel_.family != Family::kCutlass) {
      EXPECT(plans.empty() == (problem.extended != kernel_.tile.extended), each.name);
    }
    Bytes right;
    for (const Plan& plan : plans) {
      check(cudaMemcpy(out.data, before.data(), out.bytes(), cudaMemcpyHostToDevice), "reset");
      shape_.groups ? launch(grouped, plan, nullptr) : launch(grouped.gemm, plan, nullptr);
      const Bytes result = out.download();
      const int wrong = result == right ? 0 : count_wrong(result);
      EXPECT(wrong == 0, std::to_string(wrong) + " of " + each.name + ", n = " + std::to_string(n) +
                             ": " + describe(plan));
      if (wrong) break;
      right = result;
    }
    return !plans.empty();
  }

 private:
  // With no epilogue.
  GroupedGemm bare(Rows<void> out, Float output) const {
    const int m = shape_.m, n = shape_.n, k = shape_.k;
    GroupedGemm grouped{
        {rows_, n, k, kernel_.operands, {a_codes_.data, k}, {b_codes_.data, k}, out, output},
        groups_,
        n * k};
    grouped.group_rows = m;
    if (!shape_.counts.empty()) grouped.bounds = {counts_.data, 1};
    if (kernel_.tile.promoted) {
      const float* const tokens = token_blocks_.data;
      grouped.gemm.token_blocks = shape_.column_major ? BlockScales{tokens, 1, m, m * (steps_ - 1)}
                                                      : BlockScales{tokens, steps_, 1};
      grouped.gemm.channel_blocks = {channel_blocks_.data, steps_, 1, runs_ * steps_};
    }
    return grouped;
  }

  uint8_t one(Operands mixed) const {
    const bool e5m2 = kernel_.operands == mixed || kernel_.operands == Operands::kE5M2;
    return kernel_.operands == Operands::kInt8 ? 1 : e5m2 ? 0x3C : 0x38;
  }

  const int index_;
  const KernelSpec& kernel_;
  const Shape shape_;
  const int groups_ = std::max(shape_.groups, 1), rows_ = groups_ * shape_.m;
  const int steps_ = divide_up(shape_.k, kStep), runs_ = divide_up(shape_.n, kScaleBlock);
  const std::vector<int> a_ = signs(rows_ * shape_.k), b_ = signs(groups_ * shape_.n * shape_.k);
  const std::vector<float> a_blocks_ = ones_and_minus_ones(rows_ * steps_),
                           b_blocks_ = ones_and_minus_ones(groups_ * runs_ * steps_);
  const Buffer<uint8_t> a_codes_{encode(a_, one(Operands::kE5M2xE4M3))},
      b_codes_{encode(b_, one(Operands::kE4M3xE5M2))};
  const Buffer<float> token_blocks_{a_blocks_}, channel_blocks_{b_blocks_};
  const Buffer<int> counts_{shape_.counts.empty() ? std::vector{0} : shape_.counts};
  std::vector<int> sums_;
};

// Ragged tiles, rows that start anywhere, and several tiles for each CTA.
std::vector<Shape> shapes_for(const KernelSpec& kernel) {
  const int tokens = kernel.tile.tokens(), channels = kernel.tile.channels();
  std::vector<Shape> shapes;
  if (!kernel.tile.grouped) {
    shapes = {{0, tokens + 3, channels + 16, 1168},
              {0, 19, channels + 9, 272},
              {0, 2, 270 * channels, 48}};
  }
  if (kernel.tile.grouped || (kernel.family == Family::kCutlass && kernel.tile.extended)) {
    shapes.push_back({3, tokens + 3, channels + 16, 272});
    shapes.push_back({300, 2, 32, 48});
  }
  if (kernel.tile.grouped) {
    const int m = tokens + 20;
    for (bool column_major : {false, true}) {
      shapes.push_back({7, m, 24, 2560, {0, m, 1, -4, tokens + 1, INT32_MAX, 17}, column_major});
    }
    shapes.push_back({2, 5, 21, 144, {3, 5}});
    shapes.push_back({2, 5, 16, 16, {0, 0}});
  }
  return shapes;
}

}  // namespace

int main() {
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here.");
    return kSkipped;
  }
  std::set<std::string> by_trees;
  for (int index = 0; index < kKernelCount; ++index) {
    const KernelSpec& kernel = kCatalogue[index];
    const bool cutlass = kernel.family == Family::kCutlass;
    if (kernel.tile.mixed() || !(cutlass || kernel.tile.extended || kernel.tile.grouped)) continue;
    int served = 0;
    std::fprintf(stderr, "%d ", index);  // for the reader of a fault
    for (const Shape& shape : shapes_for(kernel)) {
      const Trial trial(index, shape);
      for (const Case& each : kCases) {
        if (!trial.verify(each)) continue;
        ++served;
        if (cutlass) by_trees.insert(each.name + std::string(shape.groups ? " in a batch" : ""));
      }
    }
    EXPECT(served > 0, std::to_string(index));
  }
  for (const Case& each : kCases) {
    const std::string name = each.name;
    if (each.relu || (each.output == Float::kInt32 && each.zero_points)) continue;
    EXPECT(by_trees.count(name) && by_trees.count(name + " in a batch"), name);
  }
  return testing::finish();
}
