// The C++ library's entry points: checks, and the way from its header's types to the kernels'.
#include <qgemm/qgemm.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cutlass/ptr_array/launch.h"
#include "gemm/launch.h"
#include "gemm/limits.h"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

using std::to_string;

std::string name_of(Dtype dtype) {
  constexpr const char* kNames[] = {"kE4M3", "kE5M2", "kInt8", "kBF16", "kFP16", "kFP32", "kInt32"};
  return size_t(dtype) < std::size(kNames) ? kNames[int(dtype)] : to_string(int(dtype));
}

[[noreturn]] void refuse(const std::string& name, const std::string& is, const std::string& must) {
  throw std::invalid_argument(name + " is " + is + ". It must be " + must + ".");
}

void check_range(const std::string& name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    refuse(name, to_string(value), "from " + to_string(least) + " to " + to_string(most));
  }
}

// Turns one problem into a Gemm. Its errors name the fields after `prefix`.
class Reader {
 public:
  Reader(const ScaledMm& mm, std::string prefix) : mm_(mm), prefix_(std::move(prefix)) {}

  Gemm dense() const {
    check_range(prefix_ + "m", mm_.m, 0, kLargestSize);
    check_range(prefix_ + "n", mm_.n, 0, kLargestSize);
    Gemm gemm{mm_.m, mm_.n, mm_.k, operands()};
    const bool integer = gemm.operands == Operands::kInt8;
    const int longest = integer ? INT32_MAX / (128 * (mm_.azp_adj ? 255 : 128)) : kLargestSize;
    check_range(prefix_ + "k", mm_.k, 1, longest);
    gemm.a = rows("a", mm_.a, mm_.m, mm_.k, 1, 16);
    gemm.b = rows("b", mm_.b, mm_.n, mm_.k, 1, 16);
    gemm.output = output();
    gemm.out = rows("out", mm_.out, mm_.m, mm_.n, bytes_of(gemm.output), bytes_of(gemm.output));
    read_scales(gemm);
    read_addends(gemm);

    if (!integer) absent("azp_adj", mm_.azp_adj, "unless the operands are INT8");
    if (!mm_.azp_adj) absent("azp", mm_.azp, "without azp_adj");
    gemm.epilogue.column_sum = {mm_.azp_adj, mm_.azp_adj != nullptr};
    gemm.epilogue.zero_point = {mm_.azp, mm_.azp != nullptr};
    if (mm_.activation) gemm.epilogue.activation = activation();
    if (!is_fp8(gemm.output)) absent("out_scale", mm_.out_scale, "unless the result is FP8");
    if (is_fp8(gemm.output) && !mm_.out_scale) fail("out_scale", "null", "given for an FP8 result");
    gemm.extras.out_scale = mm_.out_scale;
    if (gemm.output == Float::kInt32) {
      const char* const when = "when the result is int32";
      one_of("a", mm_.a.dtype, {Dtype::kInt8}, when);
      absent("a_scales", mm_.a_scales.data, when), absent("b_scales", mm_.b_scales.data, when);
      absent("bias", mm_.bias.data, when);
      only_scales_and_bias(when);
    }
    return gemm;
  }

  // For the entry points of several GEMMs, which take less.
  Gemm one_of_several(const char* when) const {
    one_of("a", mm_.a.dtype, {Dtype::kE4M3, Dtype::kInt8}, when);
    one_of("b", mm_.b.dtype, {mm_.a.dtype}, when);
    float_type("out", mm_.out.dtype, when);
    absent("azp_adj", mm_.azp_adj, when);
    only_scales_and_bias(when);
    return dense();
  }

 private:
  [[noreturn]] void fail(const std::string& field, const std::string& is,
                         const std::string& must) const {
    refuse(prefix_ + field, is, must);
  }

  void absent(const char* field, const void* data, const std::string& when) const {
    if (data) fail(field, "given", "null " + when);
  }

  void only_scales_and_bias(const char* when) const {
    absent("row_bias", mm_.row_bias.data, when), absent("residual", mm_.residual.data, when);
    absent("activation", mm_.activation, when);
  }

  // The place of `dtype` among those allowed.
  int one_of(const std::string& field, Dtype dtype, std::initializer_list<Dtype> allowed,
             const std::string& when = "") const {
    const auto found = std::find(allowed.begin(), allowed.end(), dtype);
    if (found != allowed.end()) return found - allowed.begin();
    std::string names;
    for (Dtype each : allowed) names += (names.empty() ? "" : " or ") + name_of(each);
    fail(field + ".dtype", name_of(dtype), when.empty() ? names : names + " " + when);
  }

  Float float_type(const char* field, Dtype dtype, const char* when = "") const {
    return Float(one_of(field, dtype, {Dtype::kBF16, Dtype::kFP16, Dtype::kFP32}, when));
  }

  Float output() const {
    using D = Dtype;  // in the order of Float
    return Float(one_of("out", mm_.out.dtype,
                        {D::kBF16, D::kFP16, D::kFP32, D::kE4M3, D::kE5M2, D::kInt32}));
  }

  Operands operands() const {
    constexpr Operands kPairs[2][2] = {{Operands::kE4M3, Operands::kE4M3xE5M2},
                                       {Operands::kE5M2xE4M3, Operands::kE5M2}};
    const int a = one_of("a", mm_.a.dtype, {Dtype::kE4M3, Dtype::kE5M2, Dtype::kInt8});
    if (mm_.a.dtype != Dtype::kInt8) {
      return kPairs[a][one_of("b", mm_.b.dtype, {Dtype::kE4M3, Dtype::kE5M2}, "beside FP8 tokens")];
    }
    one_of("b", mm_.b.dtype, {Dtype::kInt8}, "beside INT8 tokens");
    return Operands::kInt8;
  }

  Activation activation() const {
    if (const auto found = activation_named(mm_.activation, /*gated=*/false)) return *found;
    std::string names = "null";
    Activations::for_each([&](auto formula, Activation) {
      if (formula.kPointwise) (names += " or ") += formula.kName;
    });
    fail("activation", mm_.activation, names);
  }

  void check_start(const std::string& field, const void* data, int alignment) const {
    if (const int past = reinterpret_cast<uintptr_t>(data) % alignment) {
      fail(field + ".data", to_string(past) + " past a multiple of " + to_string(alignment),
           "on one");
    }
  }

  // Each row must start on `alignment` bytes.
  template <class Void>
  Rows<Void> rows(const std::string& field, const Array<Void>& array, int count, int length,
                  int element_bytes, int alignment) const {
    if (!array.data && mm_.m && mm_.n) fail(field + ".data", "null", "an address on the device");
    check_start(field, array.data, alignment);
    const int64_t pitch = array.pitch ? array.pitch : length;
    check_range(prefix_ + field + ".pitch", pitch, length, kMostElements / std::max(count, 1));
    if (pitch * element_bytes % alignment) {
      fail(field + ".pitch", to_string(pitch), "a multiple of " + to_string(alignment));
    }
    return {array.data, pitch};
  }

  void read_scales(Gemm& gemm) const {
    const auto is_blocks = [](Scales each) { return each.data && each.scaling == Scaling::kBlock; };
    const Scales a = mm_.a_scales, b = mm_.b_scales;
    if (is_blocks(a) != is_blocks(b)) {
      fail(is_blocks(a) ? "b_scales" : "a_scales", "not block scales", "so if the other is");
    }
    if (!is_blocks(a)) {
      gemm.epilogue.token_scale = {a.data, a.data && a.scaling == Scaling::kRow};
      gemm.epilogue.channel_scale = {b.data, b.data && b.scaling == Scaling::kRow};
      return;
    }
    one_of("a", mm_.a.dtype, {Dtype::kE4M3, Dtype::kE5M2}, "with block scales");
    const int steps = divide_up(mm_.k, kStep);
    gemm.token_blocks = {a.data, steps, 1};
    gemm.channel_blocks = {b.data, steps, 1};
  }

  void read_addends(Gemm& gemm) const {
    const auto read = [&](const char* field, const auto& array, Vector<void>& vector, Float& type) {
      if (!array.data) return;
      type = float_type(field, array.dtype);
      check_start(field, array.data, bytes_of(type));
      vector = {array.data, 1};
    };
    Extras& extras = gemm.extras;
    read("bias", mm_.bias, gemm.epilogue.bias, gemm.epilogue.bias_type);
    read("row_bias", mm_.row_bias, extras.row_bias, extras.row_bias_type);
    if (!mm_.residual.data) return;
    extras.residual_type = float_type("residual", mm_.residual.dtype);
    const int bytes = bytes_of(extras.residual_type);
    extras.residual = rows("residual", mm_.residual, mm_.m, mm_.n, bytes, bytes);
  }

  const ScaledMm& mm_;
  std::string prefix_;
};

void enter_hopper() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  if (!is_hopper(device)) {
    throw std::runtime_error("qgemm needs a Hopper card, which device " + to_string(device) +
                             " is not.");
  }
  ensure_context(device);
}

}  // namespace

void scaled_mm(const ScaledMm& mm, cudaStream_t stream) {
  const Gemm gemm = Reader(mm, "").dense();
  if (!gemm.m || !gemm.n) return;
  enter_hopper();
  launch(gemm, stream);
}

void grouped_mm(const ScaledMm& mm, int groups, const int32_t* ends, cudaStream_t stream) {
  GroupedGemm grouped{Reader(mm, "").one_of_several("in grouped_mm"), groups};
  Gemm& gemm = grouped.gemm;
  check_range("groups", groups, 1, std::min<int>(kMostGroups, kLargestSize / std::max(gemm.n, 1)));
  if (!ends) refuse("ends", "null", "an address on the device");
  if (!gemm.m || !gemm.n) return;
  grouped.weights_stride = gemm.n * gemm.b.pitch;
  grouped.bounds = {ends, 1};
  grouped.clears_rest = true;
  grouped.expected_rows = gemm.m;
  gemm.epilogue.bias.group_stride = gemm.n;
  gemm.epilogue.channel_scale.group_stride = gemm.epilogue.channel_scale.stride ? gemm.n : 1;
  gemm.channel_blocks.group_stride = divide_up(gemm.n, kScaleBlock) * gemm.channel_blocks.stride;
  enter_hopper();
  launch(grouped, stream);
}

size_t foreach_workspace_bytes(int count) {
  check_range("count", count, 0, kLargestSize);
  return ptr_array::workspace_bytes(count);
}

void foreach_scaled_mm(const ScaledMm* mms, int count, void* workspace, cudaStream_t stream) {
  check_range("count", count, 0, kLargestSize);
  if (!count) return;
  if (!mms) refuse("mms", "null", "an address on the host");
  if (!workspace) refuse("workspace", "null", "an address on the device");
  std::vector<Gemm> gemms;
  for (int index = 0; index < count; ++index) {
    const std::string prefix = "mms[" + to_string(index) + "].";
    gemms.push_back(Reader(mms[index], prefix).one_of_several("in foreach_scaled_mm"));
    if (gemms.back().operands != gemms[0].operands) {
      refuse(prefix + "a.dtype", name_of(mms[index].a.dtype),
             name_of(mms[0].a.dtype) + ", as the first is");
    }
    if (gemms.back().token_blocks.data) {
      refuse(prefix + "a_scales.scaling", "kBlock", "kTensor or kRow in foreach_scaled_mm");
    }
  }
  enter_hopper();
  ptr_array::launch(gemms, workspace, stream);
}

}  // namespace qgemm
