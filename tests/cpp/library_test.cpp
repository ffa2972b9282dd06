// The C++ library through its header: what it refuses, and on a Hopper card what it computes.
#include <qgemm/qgemm.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "expect.h"
#include "operands.h"
#include "plan/portable.h"
#include "sm90/device.h"

using namespace qgemm;
using namespace testing;

namespace {

constexpr int kM = 37, kN = 200, kK = 272, kBlock = 128;
using Change = std::function<void(ScaledMm&)>;

void expect_refusal(const std::string& start, const std::function<void()>& call) {
  std::string message = "no error";
  try {
    call();
  } catch (const std::invalid_argument& error) {
    message = error.what();
  }
  EXPECT(message.rfind(start, 0) == 0 && message.find("It must be") != std::string::npos,
         start + " / " + message);
}

// No check reads memory, so the host's will do.
void refuses_wrong_arguments() {
  alignas(16) static float floats[4];
  static int32_t ints[1];
  const ScaledMm good{kM, kN, kK, {floats, Dtype::kE4M3}, {floats, Dtype::kE4M3}, {floats}};
  const auto with = [&](const Change& change) {
    ScaledMm mm = good;
    change(mm);
    return mm;
  };
  const auto integers = [](ScaledMm& mm) { mm.a.dtype = mm.b.dtype = Dtype::kInt8; };
  const Scales blocks{floats, Scaling::kBlock};
  const std::pair<const char*, Change> kWrong[] = {
      {"m is -1", [](auto& mm) { mm.m = -1; }},
      {"k is 0", [](auto& mm) { mm.k = 0; }},
      {"k is 131072", [&](auto& mm) { integers(mm), mm.k = 131072; }},
      {"k is 65808", [&](auto& mm) { integers(mm), mm.k = 65808, mm.azp_adj = ints; }},
      {"a.dtype is kBF16", [](auto& mm) { mm.a.dtype = Dtype::kBF16; }},
      {"b.dtype is kInt8", [](auto& mm) { mm.b.dtype = Dtype::kInt8; }},
      {"out.dtype is kInt8", [](auto& mm) { mm.out.dtype = Dtype::kInt8; }},
      {"a.dtype is kE4M3", [](auto& mm) { mm.out.dtype = Dtype::kInt32; }},
      {"b.data is null", [](auto& mm) { mm.b.data = nullptr; }},
      {"a.data is 4 past", [](auto& mm) { mm.a.data = floats + 1; }},
      {"a.pitch is 100", [](auto& mm) { mm.k = 100; }},
      {"out.pitch is 8", [](auto& mm) { mm.out.pitch = 8; }},
      {"bias.dtype is kE4M3", [](auto& mm) { mm.bias = {floats, Dtype::kE4M3}; }},
      {"b_scales is not block", [&](auto& mm) { mm.a_scales = blocks; }},
      {"a.dtype is kInt8", [&](auto& mm) { integers(mm), mm.a_scales = mm.b_scales = blocks; }},
      {"azp_adj is given", [](auto& mm) { mm.azp_adj = ints; }},
      {"azp is given", [&](auto& mm) { integers(mm), mm.azp = ints; }},
      {"activation is tanh", [](auto& mm) { mm.activation = "tanh"; }},
      {"out_scale is given", [](auto& mm) { mm.out_scale = floats; }},
      {"out_scale is null", [](auto& mm) { mm.out.dtype = Dtype::kE4M3; }}};
  for (const auto& wrong : kWrong) {
    expect_refusal(wrong.first, [&] { scaled_mm(with(wrong.second), nullptr); });
  }

  const ScaledMm activated = with([](auto& mm) { mm.activation = "relu"; });
  expect_refusal("groups is 0", [&] { grouped_mm(good, 0, ints, nullptr); });
  expect_refusal("ends is null", [&] { grouped_mm(good, 1, nullptr, nullptr); });
  expect_refusal("activation is given", [&] { grouped_mm(activated, 1, ints, nullptr); });
  const auto after_a_good_one = [&](const char* start, const ScaledMm& second) {
    const ScaledMm mms[] = {good, second};
    expect_refusal(start, [&] { foreach_scaled_mm(mms, 2, floats, nullptr); });
  };
  after_a_good_one("mms[1].activation is given", activated);
  after_a_good_one("mms[1].a.dtype is kInt8", with(integers));
  after_a_good_one("mms[1].a_scales", with([&](auto& mm) { mm.a_scales = mm.b_scales = blocks; }));
  expect_refusal("workspace is null", [&] { foreach_scaled_mm(&good, 1, nullptr, nullptr); });
}

enum class Entry { kDense, kGrouped, kForeach };

// `extended` adds what only scaled_mm takes.
void computes(Entry entry, Dtype codes, Scaling scaling, bool extended = false) {
  const std::vector<int32_t> ends =
      entry == Entry::kGrouped ? std::vector{5, 5, 30} : std::vector{kM};
  const int groups = ends.size(), steps = divide_up(kK, kBlock),
            one = codes == Dtype::kInt8 ? 1 : 0x38;
  const std::vector<int> a = signs(kM * kK), b = signs(groups * kN * kK);
  const std::vector<int> azp = signs(kM), azp_adj = signs(kN);
  const std::vector<float> a_scales = ones_and_minus_ones(kM * steps),
                           b_scales = ones_and_minus_ones(groups * kN),
                           bias = ones_and_minus_ones(groups * kN),
                           addends = ones_and_minus_ones(kM * kN);
  const Buffer device_a(encode(a, one)), device_b(encode(b, one));
  const Buffer device_a_scales(a_scales), device_b_scales(b_scales), device_bias(bias),
      device_addends(addends), out(std::vector<float>(kM * kN, NAN));
  const Buffer device_ends(ends), device_azp(azp), device_azp_adj(azp_adj);
  const Buffer workspace(std::vector<uint8_t>(foreach_workspace_bytes(1)));

  ScaledMm mm{kM, kN, kK, {device_a.data, codes}, {device_b.data, codes}, {out.data, Dtype::kFP32}};
  mm.a_scales = {device_a_scales.data, scaling}, mm.b_scales = {device_b_scales.data, scaling};
  mm.bias = {device_bias.data, Dtype::kFP32};
  if (extended) {
    mm.row_bias = mm.residual = {device_addends.data, Dtype::kFP32};
    mm.azp = device_azp.data, mm.azp_adj = device_azp_adj.data, mm.activation = "relu";
  }
  entry == Entry::kDense     ? scaled_mm(mm, nullptr)
  : entry == Entry::kGrouped ? grouped_mm(mm, groups, device_ends.data, nullptr)
                             : foreach_scaled_mm(&mm, 1, workspace.data, nullptr);

  const auto value_at = [&](int group, int row, int column) {
    const auto scale = [&](int step) {
      const int block = group * divide_up(kN, kBlock) + column / kBlock;
      return scaling == Scaling::kTensor ? a_scales[0] * b_scales[group]
             : scaling == Scaling::kRow
                 ? a_scales[row] * b_scales[group * kN + column]
                 : a_scales[row * steps + step] * b_scales[block * steps + step];
    };
    float value = bias[group * kN + column];
    for (int i = 0; i < kK; ++i) {
      value += scale(i / kBlock) * a[row * kK + i] * b[(group * kN + column) * kK + i];
    }
    if (!extended) return value;
    value += addends[row] - scale(0) * azp[row] * azp_adj[column];
    return std::max(value, 0.0f) + addends[row * kN + column];
  };
  const std::vector<float> result = out.download();
  int wrong = 0;
  for (int row = 0; row < kM; ++row) {
    const int group = std::upper_bound(ends.begin(), ends.end(), row) - ends.begin();
    for (int column = 0; column < kN; ++column) {
      wrong += result[row * kN + column] != (group < groups ? value_at(group, row, column) : 0);
    }
  }
  EXPECT(wrong == 0, "entry " + std::to_string(int(entry)) + ", dtype " +
                         std::to_string(int(codes)) + ", scaling " + std::to_string(int(scaling)));
}

}  // namespace

int main() {
  refuses_wrong_arguments();
  if (!is_hopper(0)) {
    std::puts("There is no Hopper card here, so only the checks ran.");
    return testing::finish();
  }
  for (Entry entry : {Entry::kDense, Entry::kGrouped, Entry::kForeach}) {
    for (Dtype codes : {Dtype::kE4M3, Dtype::kInt8}) {
      for (Scaling scaling : {Scaling::kTensor, Scaling::kRow}) computes(entry, codes, scaling);
    }
    if (entry != Entry::kForeach) computes(entry, Dtype::kE4M3, Scaling::kBlock);
  }
  computes(Entry::kDense, Dtype::kInt8, Scaling::kRow, /*extended=*/true);
  return testing::finish();
}
