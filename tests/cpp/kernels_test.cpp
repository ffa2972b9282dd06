// Every dense kernel, under every schedule, against integer arithmetic on the host.
#include <cmath>
#include <vector>

#include "expect.h"
#include "gemm/launch.h"
#include "operands.h"
#include "plan/catalogue.h"
#include "quantize/quantize.h"
#include "sm90/device.h"
#include "sm90/launch.h"

using namespace qgemm;
using namespace testing;

namespace {

void multiplies_exactly(int index, int m, int n, int k) {
  const KernelSpec& kernel = kCatalogue[index];
  const auto one = [&](Operands mixed) {
    const bool e5m2 = kernel.operands == mixed || kernel.operands == Operands::kE5M2;
    return kernel.operands == Operands::kInt8 ? 1 : e5m2 ? 0x3C : 0x38;
  };
  const bool blocks = kernel.tile.promoted;
  const int steps = blocks ? divide_up(k, kStep) : 1, run = blocks ? kScaleBlock : 1;
  const std::vector<int> a = signs(m * k), b = signs(n * k);
  const int pitch = m < 3 ? m : round_up(m, 4);  // the last column of scales has no padding
  const auto a_scales = ones_and_minus_ones(pitch * (steps - 1) + m);
  const auto b_scales = ones_and_minus_ones(divide_up(n, run) * steps);

  std::vector<int> expected(m * n);
  for (int i = 0; i < m * n; ++i) {
    const int token = i / n, channel = i % n;
    for (int step = 0; step < steps; ++step) {
      int sum = 0;
      const int end = blocks ? std::min(k, (step + 1) * kStep) : k;
      for (int at = step * kStep; at < end; ++at) sum += a[token * k + at] * b[channel * k + at];
      expected[i] += sum * a_scales[step * pitch + token] * b_scales[channel / run * steps + step];
    }
  }

  const Buffer a_codes(encode(a, one(Operands::kE5M2xE4M3))),
      b_codes(encode(b, one(Operands::kE4M3xE5M2)));
  const Buffer token_scales(a_scales), channel_scales(b_scales);
  const Buffer out(std::vector<uint8_t>(m * n * bytes_of(kernel.output)));
  Gemm gemm{
      m, n, k, kernel.operands, {a_codes.data, k}, {b_codes.data, k}, {out.data, n}, kernel.output};
  if (blocks) {
    gemm.token_blocks = {token_scales.data, 1, pitch};
    gemm.channel_blocks = {channel_scales.data, steps, 1};
  } else {
    gemm.epilogue.token_scale = {token_scales.data, 1};
    gemm.epilogue.channel_scale = {channel_scales.data, 1};
  }

  const std::vector<Plan> plans = candidates(problem_of(gemm), current_context().device, {index});
  EXPECT(!plans.empty());
  for (const Plan& plan : plans) {
    check(cudaMemset(out.data, 0xFF, out.bytes()), "poison the output");
    launch(gemm, plan, nullptr);
    const std::vector<uint8_t> result = out.download();
    int wrong = 0;
    for (int i = 0; i < m * n; ++i) {
      wrong += decode(&result[i * bytes_of(kernel.output)], kernel.output) != expected[i];
    }
    EXPECT(wrong == 0, describe(plan));
  }
}

// Every tile holds a 127, so its scale is 1 and its codes are its values.
void quantizes_exactly(void (*launcher)(const Quantization&, cudaStream_t), int m, int k, int rows,
                       int columns) {
  std::vector<float> values(m * k);
  for (int i = 0; i < m * k; ++i) {
    values[i] = i % k % columns == 0 ? 127 : int(random_bits() % 255) - 127;
  }
  const int across = divide_up(k, columns);
  const std::vector<float> ones(divide_up(m, rows) * across, 1);
  const Buffer x(values),
      scales(launcher == quantize_static ? ones : std::vector<float>(ones.size(), NAN));
  const Buffer codes{std::vector<int8_t>(m * k)};
  launcher({m,
            k,
            x.data,
            k,
            Float::kFP32,
            codes.data,
            k,
            Code::kInt8,
            rows,
            columns,
            {scales.data, across, 1},
            {},
            {-128, 127, 0, 1e-30f, false, false}},
           nullptr);
  EXPECT(codes.download() == std::vector<int8_t>(values.begin(), values.end()));
  EXPECT(scales.download() == ones);
}

}  // namespace

int main() {
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here.");
    return kSkipped;
  }
  for (int index = 0; index < kKernelCount; ++index) {
    const KernelSpec& kernel = kCatalogue[index];
    if (kernel.tile.grouped || kernel.tile.sparse || kernel.tile.mixed() || kernel.tile.extended)
      continue;
    const int tokens = kernel.tile.tokens(), channels = kernel.tile.channels();
    const int odd = kernel.family == Family::kDense;
    multiplies_exactly(index, tokens + 3, channels + 24, 1040);
    if (kernel.tile.promoted) multiplies_exactly(index, tokens + 4, channels, 1040);  // in quads
    multiplies_exactly(index, 3, 400 * channels + odd, 48);
    if (odd) multiplies_exactly(index, 19, 2 * channels - 7, 1040);
    multiplies_exactly(index, 2, 270 * channels, 144);
  }
  for (int k : {1, 100, 384, 40000, 40001}) {
    quantizes_exactly(quantize_static, 131, k, 1, k);
    quantizes_exactly(quantize_tensor, 131, k, 131, k);
    quantizes_exactly(quantize_tiles, 131, k, 1, k);
    quantizes_exactly(quantize_tiles, 131, k, 1, 128);
    quantizes_exactly(quantize_tiles, 131, k, 128, 128);
  }
  return testing::finish();
}
