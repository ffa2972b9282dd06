// Every mixed-input kernel, under every schedule, against integer arithmetic on the host. Weights
// are equal in each run of 32, which no prepacked order changes: Python's tests check the orders.
#include <vector>

#include "expect.h"
#include "gemm/launch.h"
#include "gemm/stage.h"
#include "operands.h"
#include "plan/catalogue.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

constexpr int kRun = 32;

// Of -1, 0 or 1, in each code of a byte.
uint8_t code_of(int value, const DecoderSpec& spec) {
  constexpr uint8_t kDecoded[][3] = {{0x77, 0x88, 0x99}, {0x77, 0x88, 0x99}, {0xAA, 0, 0x22},
                                     {0x7F, 0x80, 0x81}, {0xB8, 0, 0x38},    {0xBC, 0, 0x3C}};
  constexpr uint8_t kLookedUp[][3] = {{0x77, 0, 0x11}, {0xBB, 0x44, 0xCC}, {0x66, 0, 0x22}};
  return (spec.fp8_tokens ? kLookedUp : kDecoded)[int(spec.element)][value + 1];
}

// The type and the bytes of a record whose scales are 1.
std::pair<ScaleType, std::vector<uint8_t>> record_of(const DecoderSpec& spec) {
  if (spec.element == Element::kUint4) return {ScaleType::kBF16, {0, 0x7F, 8, 0}};
  if (spec.element != Element::kE2M1) return {ScaleType::kBF16, {0, 0x7F}};
  if (spec.span == 64) return {ScaleType::kE4M3, {0x38, 0x38, 0x38, 0x38}};
  return {ScaleType::kE8M0, {254}};
}

std::vector<uint8_t> encode_tokens(const std::vector<int>& values, Operands operands) {
  if (is_fp8(operands)) return encode(values, 0x38);
  const bool half = operands == Operands::kFP16;
  std::vector<uint8_t> bytes;
  for (int value : values) {
    bytes.push_back(value && !half ? 0x80 : 0);
    bytes.push_back((!value ? 0 : half ? 0x3C : 0x3F) | (value < 0) << 7);
  }
  return bytes;
}

// `ends` has one entry for a dense kernel. With `staged`, the scales are MX's, as they are stored.
void multiplies_exactly(int index, const std::vector<int>& ends, int n, int k, bool staged) {
  const KernelSpec& kernel = kCatalogue[index];
  const DecoderSpec& spec = kDecoders[kernel.decoder];
  const int groups = ends.size(), m = ends.back(), runs = k / kRun;
  const int run_bytes = kRun * bits_of(spec.element) / 8, row_bytes = runs * run_bytes;
  const std::vector<int> a = signs(m * k), b = signs(groups * n * runs);
  std::vector<int> expected(m * n);
  for (int token = 0, group = 0; token < m; ++token) {
    while (token >= ends[group]) ++group;
    std::vector<int> sums(runs);
    for (int at = 0; at < k; ++at) sums[at / kRun] += a[token * k + at];
    for (int i = 0; i < n * runs; ++i) {
      expected[token * n + i / runs] += sums[i % runs] * b[group * n * runs + i];
    }
  }

  const auto [type, record] = record_of(spec);
  const int rows = divide_up(k, spec.span), pitch = round_up(n, 16);
  std::vector<uint8_t> code_bytes, record_bytes;
  for (int value : b) code_bytes.insert(code_bytes.end(), run_bytes, code_of(value, spec));
  for (int i = 0; i < groups * rows * pitch; ++i) {
    record_bytes.insert(record_bytes.end(), record.begin(), record.end());
  }
  const Buffer tokens(encode_tokens(a, kernel.operands)), codes(code_bytes), records(record_bytes);
  const Buffer stored(std::vector<uint8_t>(groups * n * runs, 127));
  const Buffer space(std::vector<uint8_t>(staged_scale_bytes(groups, n, k)));
  const Buffer out(std::vector<uint8_t>(2 * m * n));
  const Buffer one(std::vector<float>{1});
  const Buffer bounds(ends);

  GroupedGemm grouped{{m, n, k, kernel.operands}, groups, n * row_bytes, {bounds.data, 1}};
  grouped.expected_rows = m;
  Gemm& gemm = grouped.gemm;
  gemm.a = {tokens.data, k}, gemm.b = {codes.data, row_bytes}, gemm.out = {out.data, n};
  gemm.output = Float::kFP16;
  gemm.mixed = {
      kernel.decoder, row_bytes, {records.data, type, int(record.size()), spec.span, rows, pitch}};
  gemm.epilogue.channel_scale = {one.data, 0};
  if (staged) {
    stage({{tokens.data, 2 * k}, {}, {}, {stored.data, runs, n * runs}, groups}, gemm, space.data,
          nullptr);
  }

  const Problem problem = kernel.tile.grouped ? problem_of(grouped) : problem_of(gemm);
  const std::vector<Plan> plans = candidates(problem, current_context().device, {index});
  EXPECT(!plans.empty());
  for (const Plan& plan : plans) {
    check(cudaMemset(out.data, 0xFF, out.bytes()), "poison the output");
    kernel.tile.grouped ? launch(grouped, plan, nullptr) : launch(gemm, plan, nullptr);
    const std::vector<uint8_t> result = out.download();
    int wrong = 0;
    for (int i = 0; i < m * n; ++i) wrong += decode(&result[2 * i], gemm.output) != expected[i];
    EXPECT(wrong == 0, describe(plan));
  }
}

}  // namespace

int main() {
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here.");
    return kSkipped;
  }
  for (int index = 0; index < kKernelCount; ++index) {
    const KernelSpec& kernel = kCatalogue[index];
    if (!kernel.tile.mixed()) continue;
    const int tokens = kernel.tile.tokens(), channels = kernel.tile.channels();
    const bool staged = !is_fp8(kernel.operands) &&
                        kernel.decoder == decoder_for(Element::kE2M1, false, kRun) && index % 2;
    if (kernel.tile.grouped) {
      multiplies_exactly(index, {1, 1, tokens + 4, tokens + 21}, channels + 24, 1312, staged);
    } else {
      multiplies_exactly(index, {tokens + 3}, channels + 23, 1568, staged);
    }
  }
  return testing::finish();
}
