// qgemm.linear with dynamic scales. A decoding model calls it hundreds of times a token, and Python
// takes longer over a call than the GPU does. It only accepts or declines, like the other ops.
#include <algorithm>
#include <cfloat>
#include <vector>

#include "plan/tile.h"
#include "quantize/weights.h"
#include "torch/mixed.h"

namespace qgemm::ops {
namespace {

// The rules of Python's FP8 and INT8 formats.
constexpr ScaleRule kFp8{-448, 448, 0, FLT_MIN, false, false};
constexpr ScaleRule kInt8{-128, 127, 0, FLT_MIN, false, true};

// Nothing if memory has run out, so that Python meets that itself and has the message.
MaybeTensor allocate(const std::vector<int64_t>& sizes, int32_t dtype, int device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size() - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * sizes[axis];
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                               aoti_torch_device_type_cuda(), device, &handle))
    return {};
  return Tensor(handle);
}

MaybeTensor allocate_result(const View& x, int n) {
  std::vector<int64_t> sizes = x.sizes();
  sizes.back() = n;
  return allocate(sizes, x.dtype(), x.device);
}

using Name = std::optional<std::string>;

Name take_name(const MaybeString& name) { return name ? Name(take_string(*name)) : std::nullopt; }

// As a declined call takes it.
int64_t address_of(const Name& name) { return name ? int64_t(name->c_str()) : 0; }

bool accept_activation(const Name& name, Gemm& gemm) {
  const auto found = name ? activation_named(*name, /*gated=*/false) : Activation::kNone;
  if (found) gemm.epilogue.activation = *found;
  return found.has_value();
}

bool accept_weight_scales(const View& scales, Gemm& gemm) {
  if (!scales.is_float32()) return false;
  if (per_token(scales, gemm.n)) {
    gemm.epilogue.channel_scale = vector_of<float>(scales);
    return true;
  }
  return scales.rank == 2 && accept_channel_blocks(scales.matrix(), gemm);
}

struct Arguments {
  View x, weight, weight_scales, bias, column_sums;
};

// The GEMM, but for what the quantizer and the allocator will give it.
std::optional<Gemm> accept(const Arguments& given, bool asymmetric) {
  const auto x = given.x.matrix(), weight = given.weight.matrix();
  const Code code = given.weight.code() == Code::kInt8 ? Code::kInt8 : Code::kE4M3;
  const auto operands = operands_of(code, given.weight.code());
  if (given.x.rank < 2 || given.weight.rank != 2 || !x || !weight || !operands ||
      !given.x.float_type() || !x->has_dense_rows() || !weight->has_dense_rows() ||
      x->columns != weight->columns ||
      (asymmetric ? code != Code::kInt8 || x->columns > kLongestShiftedSum
                  : !given.column_sums.absent())) {
    return {};
  }
  Gemm gemm{int(x->rows),
            int(weight->rows),
            int(x->columns),
            *operands,
            {nullptr, round_up<int64_t>(x->columns, 16)},
            {weight->data, pitch_of(*weight)},
            {nullptr, weight->rows},
            *given.x.float_type()};
  if (accept_weight_scales(given.weight_scales, gemm) && accept_bias(given.bias, gemm) &&
      accept_zero_points(given.column_sums, MaybeTensor{}, gemm)) {
    return gemm;
  }
  return {};
}

MaybeTensor run(Gemm gemm, const View& x, bool asymmetric, bool pads) {
  const bool blocks = gemm.channel_blocks.data, integer = gemm.operands == Operands::kInt8;
  const int64_t m = gemm.m, code_bytes = m * gemm.a.pitch;
  const int64_t words = m * (blocks ? divide_up(gemm.k, kStep) : 2);  // a scale and a zero point
  const bool sums = asymmetric && !gemm.epilogue.column_sum.data;
  const int64_t padded_bytes = pads * gemm.n * gemm.a.pitch;
  const OnDevice device(x.device);
  const MaybeTensor out = allocate_result(x, gemm.n);
  const MaybeTensor workspace = allocate({padded_bytes + code_bytes + 4 * (words + sums * gemm.n)},
                                         aoti_torch_dtype_uint8(), x.device);
  if (!out || !workspace) return {};

  auto* const padded = static_cast<uint8_t*>(workspace->data_ptr());
  auto* const codes = padded + padded_bytes;
  auto* const scales = reinterpret_cast<float*>(codes + code_bytes);
  auto* const zero_points = asymmetric ? reinterpret_cast<int32_t*>(scales + m) : nullptr;
  if (pads || sums) {
    const Rows<void> copy{pads ? padded : nullptr, gemm.a.pitch};
    auto* const column_sums = sums ? reinterpret_cast<int32_t*>(scales + words) : nullptr;
    prepare_weights({gemm.n, gemm.k, gemm.b, copy, column_sums}, device.stream());
    if (pads) gemm.b = {copy.data, copy.pitch};
    if (sums) gemm.epilogue.column_sum = {column_sums, 1};
  }
  quantize_tiles({gemm.m,
                  gemm.k,
                  x.data,
                  x.matrix()->row_stride,
                  gemm.output,
                  codes,
                  gemm.a.pitch,
                  integer ? Code::kInt8 : Code::kE4M3,
                  1,
                  blocks ? std::min(kStep, gemm.k) : gemm.k,
                  {scales, 1, m},
                  {zero_points, 1, 0},
                  integer ? kInt8 : kFp8},
                 device.stream());

  gemm.a.data = codes;
  gemm.out.data = out->data_ptr();
  gemm.epilogue.zero_point = {zero_points, 1};
  if (blocks) {
    gemm.token_blocks = {scales, 1, m};
  } else {
    gemm.epilogue.token_scale = {scales, 1};
  }
  launch(gemm, device.stream());
  return out;
}

MaybeTensor try_linear(const Arguments& given, const Name& activation, bool asymmetric) {
  const auto& [x, weight, weight_scales, bias, column_sums] = given;
  if (!runs_here({}, {&x, &weight, &weight_scales, &bias, &column_sums})) return {};
  std::optional<Gemm> gemm = accept(given, asymmetric);
  if (!gemm || !accept_activation(activation, *gemm)) return {};
  return run(*gemm, x, asymmetric, /*pads=*/!suits_tma(*weight.matrix()));
}

Tensor linear(Tensor x, Tensor weight, Tensor weight_scales, MaybeTensor bias,
              MaybeString activation_name, bool asymmetric, MaybeTensor input_scale,
              MaybeTensor input_zero_point, MaybeTensor column_sums) {
  const Name activation = take_name(activation_name);
  if (!input_scale && !input_zero_point) {
    if (MaybeTensor out =
            try_linear({x, weight, weight_scales, bias, column_sums}, activation, asymmetric)) {
      return *out;
    }
  }
  decline("qgemm::_declined__linear", x, weight, weight_scales, bias, address_of(activation),
          asymmetric, input_scale, input_zero_point, column_sums);
  return declined_result();
}

MaybeTensor try_prepacked(const View& x, const MixedViews& weights, const View& bias,
                          const Name& activation, const WeightLayout& layout, int64_t k) {
  const auto& [data, records, channel_scales] = weights;
  if (!runs_here({}, {&x, &data, &records, &channel_scales, &bias})) return {};
  const auto tokens = x.matrix();
  if (x.rank < 2 || data.rank != 2 || !tokens || tokens->columns != k || !x.float_type() ||
      !(layout.fp8_tokens ? tokens->has_dense_rows() : !x.is_float32() && suits_tma(*tokens, 2))) {
    return {};
  }
  Gemm gemm{int(tokens->rows), 0, int(k)};
  gemm.output = *x.float_type();
  if (!accept_mixed(weights, layout, gemm) || !accept_bias(bias, gemm) ||
      !accept_activation(activation, gemm)) {
    return {};
  }
  gemm.out.pitch = gemm.n;
  if (layout.fp8_tokens) {
    gemm.a.pitch = round_up<int64_t>(k, 16);
    return run(gemm, x, /*asymmetric=*/false, /*pads=*/false);
  }
  const OnDevice device(x.device);
  const MaybeTensor out = allocate_result(x, gemm.n);
  if (!out) return {};
  gemm.a = {x.data, pitch_of(*tokens)};
  gemm.out.data = out->data_ptr();
  launch(gemm, device.stream());
  return out;
}

Tensor prepacked_linear(Tensor x, Tensor data, Tensor records, Tensor channel_scales,
                        MaybeTensor bias, MaybeString activation_name, StringHandle element_name,
                        int64_t group, bool fp8_tokens, int64_t k) {
  const Name activation = take_name(activation_name), element = take_string(element_name);
  if (MaybeTensor out = try_prepacked(x, {data, records, channel_scales}, bias, activation,
                                      {*element, group, fp8_tokens}, k)) {
    return *out;
  }
  decline("qgemm::_declined__prepacked_linear", x, data, records, channel_scales, bias,
          address_of(activation), address_of(element), group, fp8_tokens, k);
  return declined_result();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("_linear", TORCH_BOX(&linear));
  library.impl("_prepacked_linear", TORCH_BOX(&prepacked_linear));
}

}  // namespace qgemm::ops
