// Each tile of the ptr-array kernel, on lists and on groups, against arithmetic on the host.
#include <algorithm>
#include <deque>
#include <vector>

#include "cutlass/ptr_array/launch.h"
#include "cutlass/ptr_array/table.h"
#include "expect.h"
#include "operands.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

constexpr uint8_t kPoison = 0xFF;
constexpr Float kFloats[] = {Float::kBF16, Float::kFP16, Float::kFP32};

// Values of -1, 0 and 1, as `type`.
std::vector<uint8_t> encode_floats(const std::vector<int>& values, Float type) {
  const uint32_t one = type == Float::kBF16 ? 0x3F80 : type == Float::kFP16 ? 0x3C00 : 0x3F800000;
  const int size = bytes_of(type);
  std::vector<uint8_t> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = (values[i] ? one : 0) | uint32_t(values[i] < 0) << (8 * size - 1);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

// Where one GEMM lies in its Tensors, in elements.
struct Part {
  int m;
  int64_t a, b, out, a_pitch, b_pitch, out_pitch;
  int first_token, first_channel;  // of its vectors
};

// A GEMM's tensors, with `channels` rows of weights. An input whose stride is negative is absent.
struct Tensors {
  struct Inputs {
    int token_stride = 1, channel_stride = 1, bias_stride = 1;
    Float bias_type = Float::kFP32;
  };

  Tensors(const Gemm& sizes, int channels, Inputs inputs)
      : gemm(sizes),
        inputs(inputs),
        a(signs(gemm.m * gemm.a.pitch)),
        b(signs(channels * gemm.b.pitch)),
        bias(signs(2 * channels)),
        token_scales(ones_and_minus_ones(2 * gemm.m)),
        channel_scales(ones_and_minus_ones(2 * channels)),
        expected(gemm.m * gemm.out.pitch, NAN),
        device_a(encode(a, gemm.operands == Operands::kInt8 ? 1 : 0x38)),
        device_b(encode(b, gemm.operands == Operands::kInt8 ? 1 : 0x38)),
        device_bias(encode_floats(bias, inputs.bias_type)),
        out(std::vector<uint8_t>(expected.size() * bytes_of(gemm.output), kPoison)),
        device_token_scales(token_scales),
        device_channel_scales(channel_scales) {
    gemm.a.data = device_a.data, gemm.b.data = device_b.data, gemm.out.data = out.data;
    const auto give = [&](auto& vector, const auto* data, int stride) {
      if (stride >= 0) vector = {data, stride, gemm.n * stride};
    };
    give(gemm.epilogue.token_scale, device_token_scales.data, inputs.token_stride);
    give(gemm.epilogue.channel_scale, device_channel_scales.data, inputs.channel_stride);
    give(gemm.epilogue.bias, device_bias.data, inputs.bias_stride);
    gemm.epilogue.bias_type = inputs.bias_type;
  }

  void expect(const Part& part) {
    const auto at = [](const auto& values, int index, int stride, float absent) -> float {
      return stride < 0 ? absent : values[index * stride];
    };
    for (int row = 0; row < part.m; ++row) {
      for (int column = 0; column < gemm.n; ++column) {
        const int* const token = a.data() + part.a + row * part.a_pitch;
        const int* const weights = b.data() + part.b + column * part.b_pitch;
        int sum = 0;
        for (int i = 0; i < gemm.k; ++i) sum += token[i] * weights[i];
        const int channel = part.first_channel + column;
        expected[part.out + row * part.out_pitch + column] =
            at(token_scales, part.first_token + row, inputs.token_stride, 1) *
                at(channel_scales, channel, inputs.channel_stride, 1) * sum +
            at(bias, channel, inputs.bias_stride, 0);
      }
    }
  }

  // The part of a group whose rows have the tensors' own pitches.
  Part usual(int group, int start, int rows) const {
    const int64_t a = gemm.a.pitch, b = gemm.b.pitch, out = gemm.out.pitch;
    return {rows, start * a, group * gemm.n * b, start * out, a, b, out, start, group * gemm.n};
  }

  // An element that nothing expects must be as it was.
  void verify(const std::string& context) const {
    const std::vector<uint8_t> result = out.download();
    const int size = bytes_of(gemm.output);
    int wrong = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      const uint8_t* const at = &result[i * size];
      wrong += std::isnan(expected[i]) ? std::count(at, at + size, kPoison) != size
                                       : decode(at, gemm.output) != expected[i];
    }
    EXPECT(wrong == 0, context + ": " + std::to_string(wrong) + " of " + std::to_string(gemm.m) +
                           " x " + std::to_string(gemm.n) + " x " + std::to_string(gemm.k) +
                           ", output " + std::to_string(int(gemm.output)));
  }

  Gemm gemm;
  Inputs inputs;
  std::vector<int> a, b, bias;
  std::vector<float> token_scales, channel_scales, expected;
  Buffer<uint8_t> device_a, device_b, device_bias, out;
  Buffer<float> device_token_scales, device_channel_scales;
};

struct Kernel {
  Operands operands;
  int tile;

  Gemm sized(int m, int n, int k, Float output, int padding = 0) const {
    const int64_t pitch = round_up(std::max(k, 1), 16) + padding;
    return {m, n, k, operands, {nullptr, pitch}, {nullptr, pitch}, {nullptr, n + padding}, output};
  }
  std::string name(const char* test) const {
    return (operands == Operands::kInt8 ? "int8, " : "e4m3, ") + std::to_string(tile) + ", " + test;
  }
};

Buffer<uint8_t> workspace_for(int count) {
  return Buffer(std::vector<uint8_t>(ptr_array::workspace_bytes(count), kPoison));
}

// There are enough tiles that each CTA goes from problem to problem.
void multiplies_a_list(const Kernel& kernel, int count, std::initializer_list<int> depths) {
  const auto pick = [](std::initializer_list<int> options) {
    return options.begin()[random_bits() % options.size()];
  };
  std::deque<Tensors> problems;
  std::vector<Gemm> gemms;
  for (int index = 0; index < count; ++index) {
    const int m = pick({0, 1, 5, kernel.tile, kernel.tile + 1, 2 * kernel.tile + 9});
    const int n = pick({0, 1, 8, 77, 128, 136, 264});
    const Gemm sizes = kernel.sized(m, n, pick(depths), kFloats[index % 3], pick({0, 16}));
    const Tensors::Inputs inputs{pick({-1, 0, 1, 2}), pick({-1, 0, 1, 2}), pick({-1, 0, 1, 2}),
                                 kFloats[random_bits() % 3]};
    Tensors& problem = problems.emplace_back(sizes, n, inputs);
    problem.expect(problem.usual(0, 0, m));
    gemms.push_back(problem.gemm);
  }
  ptr_array::launch(gemms, workspace_for(count).data, nullptr, kernel.tile);
  for (const Tensors& problem : problems) problem.verify(kernel.name("list"));
}

void follows_ends(const Kernel& kernel, int m, int n, int k, Float output,
                  const std::vector<int64_t>& ends) {
  const int groups = ends.size();
  Tensors tensors(kernel.sized(m, n, k, output), groups * n, {1, 2, 1, Float::kBF16});
  int start = 0;
  for (int group = 0; group < groups; ++group) {
    const int end = std::clamp<int64_t>(ends[group], start, m);
    tensors.expect(tensors.usual(group, start, end - start));
    start = end;
  }
  std::fill(tensors.expected.begin() + start * n, tensors.expected.end(), 0);

  const Buffer device_ends(ends);
  const GroupedGemm grouped{
      tensors.gemm, groups, n * tensors.gemm.b.pitch, {device_ends.data, 1, true}, nullptr,
      true,         m};
  ptr_array::launch(grouped, ptr_array::Taken::kAll, workspace_for(groups).data, nullptr,
                    kernel.tile);
  tensors.verify(kernel.name("ends"));
}

void follows_strides(const Kernel& kernel, ptr_array::Taken taken, bool all_usual) {
  constexpr int kN = 136, kK = 144, kRows = 170, kGroups = 7;
  // The usual ones, three that TMA can follow, two that it cannot, and an empty group's.
  std::vector<int64_t> a{kK, 2 * kK, kK, kK + 16, kK + 1, 0, -1},
      b{kK, kK, 2 * kK, kK + 32, kK, kK / 2, -1}, out{kN, kN + 8, kN, kN + 1, kN, 2 * kN, -1};
  if (all_usual) a.assign(kGroups, kK), b.assign(kGroups, kK), out.assign(kGroups, kN);
  Tensors tensors(kernel.sized(kGroups * 2 * kRows, kN, kK, Float::kBF16), kGroups * kN,
                  {1, 1, -1});
  std::vector<int32_t> starts, sizes;
  for (int group = 0; group < kGroups; ++group) {
    const int rows = group + 1 < kGroups ? kRows - group : 0;
    starts.push_back(group * 2 * kRows);
    sizes.insert(sizes.end(), {rows, kN, kK});
    Part part = tensors.usual(group, starts.back(), rows);
    part.a_pitch = a[group], part.b_pitch = b[group], part.out_pitch = out[group];
    if (taken == ptr_array::Taken::kAll || (group > 0 && !all_usual)) tensors.expect(part);
  }

  const Buffer device_starts(starts), device_sizes(sizes);
  const Buffer of_a(a), of_b(b), of_out(out);
  GroupedGemm grouped{tensors.gemm,      kGroups, kN * kK,       {device_starts.data, 1},
                      device_sizes.data, false,   tensors.gemm.m};
  grouped.strides = {{of_a.data, 1, true}, {of_b.data, 1, true}, {of_out.data, 1, true}};
  ptr_array::launch(grouped, taken, workspace_for(kGroups).data, nullptr, kernel.tile);
  tensors.verify(kernel.name("strides"));
}

}  // namespace

int main() {
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here.");
    return kSkipped;
  }
  ensure_context(0);
  std::vector<int64_t> many(1100);
  for (size_t i = 1; i < many.size(); ++i) many[i] = many[i - 1] + random_bits() % 8;

  for (Operands operands : {Operands::kE4M3, Operands::kInt8}) {
    for (int tile : ptr_array::kTileTokens) {
      const Kernel kernel{operands, tile};
      multiplies_a_list(kernel, 1, {128});
      multiplies_a_list(kernel, 170, {1, 16, 100, 272, 1168});
      multiplies_a_list(kernel, 100, {0, 0, 48});
      follows_ends(kernel, 3 * tile + 40, 264, 272, Float::kBF16, {0, 3, tile + 3, 3 * tile + 9});
      follows_ends(kernel, tile + 40, 9, 1168, Float::kFP16, {-5, 7, 3, INT64_MAX, 1, INT64_MIN});
      follows_ends(kernel, 3, 8, 16, Float::kFP32, {0, 0});
      follows_ends(kernel, many.back(), 40, 48, Float::kBF16, many);
      for (auto taken : {ptr_array::Taken::kAll, ptr_array::Taken::kStrided}) {
        for (bool all_usual : {false, true}) follows_strides(kernel, taken, all_usual);
      }
    }
  }
  return testing::finish();
}
