// Every grouped kernel, under every schedule, and the MoE layer, against arithmetic on the host.
// Wrong ends and ids are among the inputs.
#include <algorithm>
#include <vector>

#include "expect.h"
#include "gemm/launch.h"
#include "moe/layer.h"
#include "operands.h"
#include "plan/catalogue.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

// A stack of matrices of -1, 0 and 1, with scales of -1 and 1.
struct Stack {
  Stack(int groups, int n, int k, Operands operands, bool blocks)
      : n(n),
        k(k),
        run(blocks ? kScaleBlock : 1),
        steps(blocks ? divide_up(k, kStep) : 1),
        values(signs(groups * n * k)),
        scales(ones_and_minus_ones(groups * divide_up(n, run) * steps)),
        device_codes(encode(values, operands == Operands::kInt8 ? 1 : 0x38)),
        device_scales(scales),
        grouped{{0, n, k, operands, {}, {device_codes.data, k}, {}, Float::kBF16}, groups, n * k} {
    if (blocks) {
      grouped.gemm.channel_blocks = {device_scales.data, steps, 1, divide_up(n, run) * steps};
    } else {
      grouped.gemm.epilogue.channel_scale = {device_scales.data, 1, n};
    }
  }

  // Scaled.
  std::vector<float> times(int group, const float* row) const {
    std::vector<float> result(n);
    for (int channel = 0; channel < n; ++channel) {
      const float* scale = &scales[(group * divide_up(n, run) + channel / run) * steps];
      const int* weights = &values[(group * n + channel) * k];
      for (int at = 0; at < k; ++at) {
        result[channel] += row[at] * weights[at] * scale[steps > 1 ? at / kStep : 0];
      }
    }
    return result;
  }

  int n, k, run, steps;
  std::vector<int> values;
  std::vector<float> scales;
  Buffer<uint8_t> device_codes;
  Buffer<float> device_scales;
  GroupedGemm grouped;
};

void multiplies_exactly(int index, int m, int n, int k, const std::vector<int64_t>& ends) {
  const KernelSpec& kernel = kCatalogue[index];
  const Stack stack(ends.size(), n, k, kernel.operands, kernel.tile.promoted);
  const std::vector<int> a = signs(m * k);
  const std::vector<float> a_scales = ones_and_minus_ones(m * stack.steps);

  std::vector<float> expected(m * n), row(k);
  for (int group = 0, token = 0; group < int(ends.size()); ++group) {
    for (; token < std::min<int64_t>(ends[group], m); ++token) {
      for (int at = 0; at < k; ++at) {
        row[at] = a[token * k + at] * a_scales[token * stack.steps + at / kStep % stack.steps];
      }
      std::copy_n(stack.times(group, row.data()).begin(), n, &expected[token * n]);
    }
  }

  const Buffer a_codes(encode(a, kernel.operands == Operands::kInt8 ? 1 : 0x38));
  const Buffer token_scales(a_scales);
  const Buffer device_ends(ends);
  const Buffer out(std::vector<uint8_t>(m * n * 2));
  GroupedGemm grouped = stack.grouped;
  grouped.expected_rows = grouped.gemm.m = m;
  grouped.gemm.a = {a_codes.data, k};
  grouped.gemm.out = {out.data, n};
  grouped.bounds = {device_ends.data, 1, true};
  grouped.clears_rest = true;
  if (kernel.tile.promoted) {
    grouped.gemm.token_blocks = {token_scales.data, stack.steps, 1};
  } else {
    grouped.gemm.epilogue.token_scale = {token_scales.data, 1};
  }

  const std::vector<Plan> plans =
      candidates(problem_of(grouped), current_context().device, {index});
  EXPECT(!plans.empty());
  for (const Plan& plan : plans) {
    check(cudaMemset(out.data, 0xFF, out.bytes()), "poison the output");
    launch(grouped, plan, nullptr);
    const std::vector<uint8_t> result = out.download();
    int wrong = 0;
    for (int i = 0; i < m * n; ++i) wrong += decode(&result[2 * i], Float::kBF16) != expected[i];
    EXPECT(wrong == 0, describe(plan) + ", " + std::to_string(ends.size()) + " groups");
  }
}

void takes_every_kind_of_group(int index) {
  const Tile& tile = kCatalogue[index].tile;
  const int tokens = tile.tokens(), channels = tile.channels();
  std::vector<int64_t> every_width{0};
  for (int rows = 5; rows < tokens + 32; rows += tile.granule()) {
    every_width.push_back(every_width.back() + rows);
  }
  multiplies_exactly(index, every_width.back() + 3, channels + 24, 272, every_width);
  multiplies_exactly(index, tokens + 40, 9, 1168, {-5, 7, 3, 30, INT64_MAX, 1, INT64_MIN});
  multiplies_exactly(index, 3, 8, 16, {0, 0});

  // Each CTA takes several tiles. The largest tile leaves its table room for only 405 groups.
  std::vector<int64_t> many(tile.requantizes() ? 400 : 1100);
  for (size_t i = 1; i < many.size(); ++i) many[i] = many[i - 1] + random_bits() % 8;
  multiplies_exactly(index, many.back(), 40, 48, many);
}

// Tokens of -1, 0 and 1 quantize exactly. That leaves half a code for each gated value, and the
// roundings to bfloat16.
template <int kHidden>
void computes_a_layer(int tokens, Operands operands, bool blocks, bool mapped) {
  constexpr int kExperts = 5, kTopk = 3, kInner = 160;
  const Stack w13(kExperts, 2 * kInner, kHidden, operands, blocks),
      w2(kExperts, kHidden, kInner, operands, blocks);
  const std::vector<int> map{4, -1, 0, 2, 77, 1, 3}, values = signs(tokens * kHidden);
  const std::vector<float> x(values.begin(), values.end());
  const std::vector<float> weights = ones_and_minus_ones(tokens * kTopk);
  std::vector<int64_t> ids(tokens * kTopk);
  for (int64_t& id : ids)
    id = int(random_bits() % 9) - 1 + (int64_t(random_bits() % 16 == 0) << 32);
  std::vector<uint16_t> x_bits;
  for (int value : values) x_bits.push_back((value ? 0x3F80 : 0) | (value < 0) << 15);

  const Buffer device_x(x_bits);
  const Buffer device_ids(ids);
  const Buffer device_map(map);
  const Buffer device_weights(weights);
  const Buffer out(std::vector<uint8_t>(2 * x.size(), 0xFF));
  const Buffer workspace(std::vector<uint8_t>(
      moe::workspace_bytes({tokens * kTopk, kExperts, kHidden, kInner, Float::kBF16}), 0xFF));
  const moe::Routing routing{tokens,
                             kTopk,
                             kExperts,
                             {device_ids.data, 1, true},
                             {mapped ? device_map.data : nullptr, 1},
                             int(map.size()),
                             device_weights.data};
  moe::run({routing,
            {device_x.data, kHidden},
            {out.data, kHidden},
            w13.grouped,
            w2.grouped,
            *activation_named("silu", true)},
           workspace.data, nullptr);
  const std::vector<uint8_t> result = out.download();

  int wrong = 0;
  for (int token = 0; token < tokens; ++token) {
    std::vector<float> expected(kHidden);
    double variance = 0;  // at most, of an output's error
    for (int choice = token * kTopk; choice < (token + 1) * kTopk; ++choice) {
      int64_t expert = ids[choice];
      if (mapped) expert = uint64_t(expert) < map.size() ? map[expert] : -1;
      if (uint64_t(expert) >= kExperts) continue;
      std::vector<float> h = w13.times(expert, &x[token * kHidden]);
      float top = 0;
      for (int i = 0; i < kInner; ++i) {
        h[i] *= h[kInner + i] / (1 + std::exp(-h[i]));
        top = std::max(top, std::abs(h[i]));
      }
      for (int i = 0; i < kInner; ++i) {
        variance += std::pow(operands == Operands::kInt8 ? top / 254 : h[i] / 16, 2) / 3;
      }
      const std::vector<float> y = w2.times(expert, h.data());
      for (int i = 0; i < kHidden; ++i) expected[i] += weights[choice] * y[i];
    }
    for (int i = 0; i < kHidden; ++i) {
      const float error = decode(&result[2 * (token * kHidden + i)], Float::kBF16) - expected[i];
      wrong += !(std::abs(error) <= 6 * std::sqrt(variance) + std::abs(expected[i]) / 128);
    }
  }
  EXPECT(wrong == 0, std::to_string(wrong) + " values of " + std::to_string(tokens) + " tokens");
}

}  // namespace

int main() {
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here.");
    return kSkipped;
  }
  for (int index = 0; index < kKernelCount; ++index) {
    const Tile& tile = kCatalogue[index].tile;
    if (tile.grouped && !tile.mixed() && !tile.extended) takes_every_kind_of_group(index);
  }
  std::string launched;
  launch_trace = &launched;
  for (int tokens : {1, 3, 50, 341, 342, 3000}) {
    for (bool mapped : {false, true}) {
      for (auto compute : {computes_a_layer<144>, computes_a_layer<128>}) {
        compute(tokens, Operands::kE4M3, false, mapped);
        compute(tokens, Operands::kE4M3, true, mapped);
        compute(tokens, Operands::kInt8, false, mapped);
      }
    }
  }
  for (const char* route : {"moe_gemv", "gathering", "gated", "gate: silu"}) {
    EXPECT(launched.find(route) != std::string::npos, route);
  }
  return testing::finish();
}
