// Every sparse kernel, under every schedule, against integer arithmetic on the host.
#include <vector>

#include "expect.h"
#include "gemm/launch.h"
#include "operands.h"
#include "plan/catalogue.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

std::vector<uint8_t> encode_as(Operands operands, const std::vector<int>& values) {
  if (operands == Operands::kInt8) return encode(values, 1);
  if (operands == Operands::kE4M3) return encode(values, 0x38);
  const int one = operands == Operands::kFP16 ? 0x3C00 : 0x3F80;
  std::vector<uint8_t> bytes;
  for (int value : values) {
    const int code = (value ? one : 0) | (value < 0) << 15;
    bytes.insert(bytes.end(), {uint8_t(code), uint8_t(code >> 8)});
  }
  return bytes;
}

void multiplies_exactly(int index, int m, int n, int k, Float output) {
  const Operands operands = kCatalogue[index].operands;
  const int pitch = round_up(k, 32), rows = round_up(n, 16);
  const std::vector<int> a = signs(m * pitch), kept = signs(n * pitch / 2);
  const auto a_scales = ones_and_minus_ones(m), b_scales = ones_and_minus_ones(n);
  const auto bias = ones_and_minus_ones(n);

  std::vector<uint8_t> positions(divide_up(k, 256) * 4 * rows * 8, 0x44);
  std::vector<int> acc(m * n);
  for (int channel = 0; channel < n; ++channel) {
    for (int group = 0; group < k / 4; ++group) {
      constexpr int kNibbles[] = {0x4, 0x8, 0xC, 0x9, 0xD, 0xE};
      const int nibble = kNibbles[random_bits() % 6];
      positions[(group / 16 * rows + channel) * 8 + group % 16 / 2] ^= (nibble ^ 4)
                                                                       << group % 2 * 4;
      const int* const pair = &kept[channel * pitch / 2 + 2 * group];
      for (int token = 0; token < m; ++token) {
        const int* const four = &a[token * pitch + 4 * group];
        acc[token * n + channel] += pair[0] * four[nibble % 4] + pair[1] * four[nibble / 4];
      }
    }
  }

  const Buffer a_codes(encode_as(operands, a)), b_codes(encode_as(operands, kept));
  const Buffer token_scales(a_scales), channel_scales(b_scales), biases(bias);
  const Buffer meta(positions), out(std::vector<uint8_t>(m * n * bytes_of(output)));
  SparseGemm sparse{
      {m, n, k, operands, {a_codes.data, pitch}, {b_codes.data, pitch / 2}, {out.data, n}, output},
      meta.data};
  sparse.gemm.epilogue.token_scale = {token_scales.data, 1};
  sparse.gemm.epilogue.channel_scale = {channel_scales.data, 1};
  sparse.gemm.epilogue.bias = {biases.data, 1};

  const std::vector<Plan> plans = candidates(problem_of(sparse), current_context().device, {index});
  EXPECT(!plans.empty());
  for (const Plan& plan : plans) {
    check(cudaMemset(out.data, 0xFF, out.bytes()), "poison the output");
    launch(sparse, plan, nullptr);
    const std::vector<uint8_t> result = out.download();
    int wrong = 0;
    for (int i = 0; i < m * n; ++i) {
      const float expected = acc[i] * a_scales[i / n] * b_scales[i % n] + bias[i % n];
      wrong += decode(&result[i * bytes_of(output)], output) != expected;
    }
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
    const Tile& tile = kCatalogue[index].tile;
    if (!tile.sparse) continue;
    multiplies_exactly(index, tile.tokens() + 3, tile.channels() + 24, 2060, Float::kBF16);
    multiplies_exactly(index, 3, 400 * tile.channels() + 1, 4, Float::kFP16);
    multiplies_exactly(index, 2, 270 * tile.channels(), 400, Float::kBF16);
    multiplies_exactly(index, 5, 7, 256, Float::kFP32);
  }
  return testing::finish();
}
