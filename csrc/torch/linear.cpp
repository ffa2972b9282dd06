// qgemm.linear with dynamic scales. A decoding model calls it hundreds of times a token, and Python
// takes longer over a call than the GPU does. It only accepts or declines, like the other ops.
#include <algorithm>
#include <cfloat>
#include <vector>

#include "plan/tile.h"
#include "quantize/weights.h"
#include "torch/gemm.h"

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
  std::vector<int64_t> sizes = x.sizes();
  sizes.back() = gemm.n;
  const OnDevice device(x.device);
  const MaybeTensor out = allocate(sizes, x.dtype(), x.device);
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

MaybeTensor try_linear(const Arguments& given, const MaybeString& activation_name,
                       bool asymmetric) {
  const auto& [x, weight, weight_scales, bias, column_sums] = given;
  if (!runs_here({}, {&x, &weight, &weight_scales, &bias, &column_sums})) return {};
  std::optional<Gemm> gemm = accept(given, asymmetric);
  const auto activation = activation_name
                              ? activation_named(text_of(*activation_name), /*gated=*/false)
                              : Activation::kNone;
  if (!gemm || !activation) return {};
  gemm->epilogue.activation = *activation;
  return run(*gemm, x, asymmetric, /*pads=*/!suits_tma(*weight.matrix()));
}

Tensor linear(Tensor x, Tensor weight, Tensor weight_scales, MaybeTensor bias,
              MaybeString activation, bool asymmetric, MaybeTensor input_scale,
              MaybeTensor input_zero_point, MaybeTensor column_sums) {
  if (!input_scale && !input_zero_point) {
    if (MaybeTensor out =
            try_linear({x, weight, weight_scales, bias, column_sums}, activation, asymmetric)) {
      if (activation) TORCH_ERROR_CODE_CHECK(torch_delete_string(*activation));
      return *out;
    }
  }
  decline("qgemm::_declined__linear", x, weight, weight_scales, bias, activation, asymmetric,
          input_scale, input_zero_point, column_sums);
  return declined_result();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) { library.impl("_linear", TORCH_BOX(&linear)); }

}  // namespace qgemm::ops
