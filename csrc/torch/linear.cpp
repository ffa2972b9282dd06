// qgemm.linear with dynamic scales. A decoding model calls it hundreds of times a token, and Python
// takes longer over a call than the GPU does. It only accepts or declines, like the other ops.
#include "torch/linear.h"

#include <algorithm>
#include <map>

#include "plan/tile.h"
#include "quantize/weights.h"
#include "torch/mixed.h"

namespace qgemm::ops {
namespace {

using MaybeDtype = std::optional<torch::headeronly::ScalarType>;

// By the code that a tensor's dtype has.
int32_t dtype_or(MaybeDtype given, int32_t usual) {
  return given ? torch::stable::detail::to<int32_t>(torch::stable::detail::from(*given)) : usual;
}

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

int64_t scale_words(const Gemm& gemm) {  // by token, there is room for a zero point too
  return int64_t(gemm.m) * (gemm.channel_blocks.data ? divide_up(gemm.k, kStep) : 2);
}

}  // namespace

std::optional<Gemm> accept_weight(int64_t m, const View& weight, const View& scales, Float output) {
  const auto rows = weight.matrix();
  const bool integer = weight.code() == Code::kInt8;
  const auto operands = operands_of(integer ? Code::kInt8 : Code::kE4M3, weight.code());
  if (weight.rank != 2 || !rows || !operands || !rows->has_dense_rows() ||
      (integer && rows->columns > kLongestInt8Sum)) {
    return {};
  }
  Gemm gemm{int(m),
            int(rows->rows),
            int(rows->columns),
            *operands,
            {nullptr, round_up<int64_t>(rows->columns, 16)},
            {rows->data, pitch_of(*rows)},
            {nullptr, rows->rows},
            output};
  if (!accept_weight_scales(scales, gemm)) return {};
  return gemm;
}

int64_t token_bytes(const Gemm& gemm) { return gemm.m * gemm.a.pitch + 4 * scale_words(gemm); }

Quantization place_tokens(Gemm& gemm, uint8_t* memory, Rows<const void> x, Float x_type,
                          bool zero_points) {
  const bool blocks = gemm.channel_blocks.data, integer = gemm.operands == Operands::kInt8;
  auto* const scales = reinterpret_cast<float*>(memory + gemm.m * gemm.a.pitch);
  auto* const points = zero_points ? reinterpret_cast<int32_t*>(scales + gemm.m) : nullptr;
  gemm.a.data = memory;
  gemm.epilogue.zero_point = {points, 1};
  if (blocks) {
    gemm.token_blocks = {scales, 1, gemm.m};
  } else {
    gemm.epilogue.token_scale = {scales, 1};
  }
  return {gemm.m,
          gemm.k,
          x.data,
          x.pitch,
          x_type,
          memory,
          gemm.a.pitch,
          integer ? Code::kInt8 : Code::kE4M3,
          1,
          blocks ? std::min(kStep, gemm.k) : gemm.k,
          {scales, 1, gemm.m},
          {points, 1, 0},
          integer ? kInt8Rule : kFp8Rule};
}

namespace {

MaybeTensor run(Gemm gemm, const View& x, int32_t out_dtype, bool asymmetric, bool pads) {
  const bool sums = asymmetric && !gemm.epilogue.column_sum.data;
  const int64_t padded_bytes = pads * gemm.n * gemm.a.pitch;
  const int64_t sums_start = padded_bytes + token_bytes(gemm);
  const OnDevice device(x.device);
  const MaybeTensor out = allocate_rows(x, gemm.n, out_dtype);
  const Workspace workspace(sums_start + int64_t(4) * sums * gemm.n);
  if (!out || !workspace.data()) return {};

  const cudaStream_t stream = device.stream();
  uint8_t* const padded = workspace.data();
  if (pads || sums) {
    const Rows<void> copy{pads ? padded : nullptr, gemm.a.pitch};
    auto* const column_sums = sums ? reinterpret_cast<int32_t*>(padded + sums_start) : nullptr;
    prepare_weights({gemm.n, gemm.k, gemm.b, copy, column_sums}, stream);
    if (pads) gemm.b = {copy.data, copy.pitch};
    if (sums) gemm.epilogue.column_sum = {column_sums, 1};
  }
  const Rows<const void> rows{x.data, x.matrix()->row_stride};
  quantize_tiles(place_tokens(gemm, padded + padded_bytes, rows, *x.float_type(), asymmetric),
                 stream);
  gemm.out.data = out->data_ptr();
  launch(gemm, stream);
  return out;
}

// For tokens that need no quantizing.
MaybeTensor run_alone(Gemm gemm, const View& x, int32_t out_dtype) {
  const OnDevice device(x.device);
  const MaybeTensor out = allocate_rows(x, gemm.n, out_dtype);
  if (!out) return {};
  gemm.a = {x.data, pitch_of(*x.matrix())};
  gemm.out.data = out->data_ptr();
  launch(gemm, device.stream());
  return out;
}

struct Arguments {
  View x, weight, weight_scales, bias;
};

// The GEMM, but for what the quantizer and the allocator will give it.
std::optional<Gemm> accept(const Arguments& given, const Name& activation, int32_t out_dtype) {
  const auto x = given.x.matrix();
  const auto output = float_type_of(out_dtype);
  if (given.x.rank < 2 || !x || !x->has_dense_rows() || !output) return {};
  std::optional<Gemm> gemm = accept_weight(x->rows, given.weight, given.weight_scales, *output);
  if (!gemm || gemm->k != x->columns || !accept_bias(given.bias, *gemm) ||
      !accept_activation(activation, *gemm)) {
    return {};
  }
  return gemm;
}

MaybeTensor try_linear(const Arguments& given, const View& column_sums, const Name& activation,
                       bool asymmetric, MaybeDtype dtype) {
  const auto& [x, weight, weight_scales, bias] = given;
  if (!runs_here({}, {&x, &weight, &weight_scales, &bias, &column_sums})) return {};
  const int32_t out_dtype = dtype_or(dtype, x.dtype());
  std::optional<Gemm> gemm = accept(given, activation, out_dtype);
  if (!gemm || !x.float_type() ||
      (asymmetric ? gemm->operands != Operands::kInt8 || gemm->k > kLongestShiftedSum
                  : !column_sums.absent()) ||
      !accept_zero_points(column_sums, MaybeTensor{}, *gemm)) {
    return {};
  }
  return run(*gemm, x, out_dtype, asymmetric, /*pads=*/!suits_tma(*weight.matrix()));
}

Tensor linear(Tensor x, Tensor weight, Tensor weight_scales, MaybeTensor bias,
              MaybeString activation_name, bool asymmetric, MaybeTensor input_scale,
              MaybeTensor input_zero_point, MaybeTensor column_sums, MaybeDtype out_dtype) {
  const Name activation = take_name(activation_name);
  if (!input_scale && !input_zero_point) {
    if (MaybeTensor out = try_linear({x, weight, weight_scales, bias}, column_sums, activation,
                                     asymmetric, out_dtype)) {
      return *out;
    }
  }
  decline("qgemm::_declined__linear", x, weight, weight_scales, bias, address_of(activation),
          asymmetric, input_scale, input_zero_point, column_sums, out_dtype);
  return declined_result();
}

// `format` is Python's key for that of the codes, which must be those that the weight would give.
bool accept_token_scales(const View& x, const View& scales, const std::string& format, Gemm& gemm) {
  const bool integer = gemm.operands == Operands::kInt8, blocks = gemm.channel_blocks.data;
  const auto grid = scales.matrix();
  if (x.code() != (integer ? Code::kInt8 : Code::kE4M3) || !grid || !scales.is_float32() ||
      scales.rank != x.rank) {
    return false;
  }
  if (!blocks && format == (integer ? "int8/tensor" : "fp8/tensor")) {
    gemm.epilogue.token_scale = vector_of<float>(scales);
    return scales.count == 1;
  }
  for (int axis = 0; axis < x.rank - 1; ++axis) {
    if (scales.size(axis) != x.size(axis)) return false;
  }
  if (blocks) {
    gemm.token_blocks = block_scales_of(*grid);
    return format == "fp8_block/1x128" && grid->columns == divide_up(gemm.k, kStep);
  }
  gemm.epilogue.token_scale = vector_of<float>(scales);
  return format == (integer ? "int8/row" : "fp8/row") && grid->columns == 1;
}

// The same as `accept`, for a prepacked weight, whose scales are its records.
std::optional<Gemm> accept_prepacked(const Arguments& given, const View& channel_scales,
                                     const WeightLayout& layout, const Name& activation,
                                     int32_t out_dtype) {
  const auto x = given.x.matrix();
  const auto output = float_type_of(out_dtype);
  if (given.x.rank < 2 || given.weight.rank != 2 || !x || !x->has_dense_rows() || !output ||
      channel_scales.absent()) {
    return {};
  }
  Gemm gemm{int(x->rows), 0, int(x->columns)};
  gemm.output = given.x.float_type().value_or(*output);  // which names 16-bit tokens' type
  if (!accept_mixed({given.weight, given.weight_scales, channel_scales}, layout, gemm) ||
      !accept_bias(given.bias, gemm) || !accept_activation(activation, gemm)) {
    return {};
  }
  gemm.output = *output;
  gemm.a.pitch = round_up<int64_t>(gemm.k, 16), gemm.out.pitch = gemm.n;
  return gemm;
}

// That of a weight that was prepacked for FP8 tokens, by Python's key for its format.
std::optional<WeightLayout> w4a8_layout(const std::string& key) {
  static const std::map<std::string, WeightLayout> kLayouts = [] {
    std::map<std::string, WeightLayout> layouts{{"mxfp4/1x32/packed_a8", {"e2m1", 32, true}}};
    for (const int group : {0, 32, 64, 128}) {
      const std::string scaling = group ? "/1x" + std::to_string(group) : "/row";
      layouts["int4" + scaling + "/packed_a8"] = {"int4", group, true};
      layouts["uint4" + scaling + "/zp/packed_a8"] = {"uint4", group, true};
    }
    return layouts;
  }();
  const auto found = kLayouts.find(key);
  if (found == kLayouts.end()) return {};
  return found->second;
}

MaybeTensor try_quantized(const Arguments& given, const View& x_scales, const std::string& x_format,
                          const View& channel_scales, const Name& format, int64_t k,
                          const Name& activation, int32_t out_dtype) {
  const auto& [x, weight, weight_scales, bias] = given;
  if (!runs_here({}, {&x, &x_scales, &weight, &weight_scales, &channel_scales, &bias})) return {};
  std::optional<Gemm> gemm;
  if (!format) {
    gemm = accept(given, activation, out_dtype);
  } else if (const auto layout = w4a8_layout(*format)) {
    gemm = accept_prepacked(given, channel_scales, *layout, activation, out_dtype);
  }
  if (!gemm || gemm->k != k || !suits_tma(*x.matrix()) || !suits_tma(*weight.matrix()) ||
      !accept_token_scales(x, x_scales, x_format, *gemm)) {
    return {};
  }
  return run_alone(*gemm, x, out_dtype);
}

Tensor quantized_linear(Tensor x, MaybeTensor x_scales, MaybeTensor x_zero_points,
                        MaybeTensor x_global_scale, StringHandle x_key, Tensor weight,
                        MaybeTensor weight_scales, MaybeTensor weight_zero_points,
                        MaybeTensor weight_global_scale, MaybeString key, int64_t k,
                        MaybeTensor bias, MaybeString activation_name,
                        torch::headeronly::ScalarType out_dtype) {
  const Name x_format = take_string(x_key), format = take_name(key);
  const Name activation = take_name(activation_name);
  if (!x_zero_points && !x_global_scale) {
    if (MaybeTensor out =
            try_quantized({x, weight, weight_scales, bias}, x_scales, *x_format,
                          weight_global_scale, format, k, activation, dtype_or(out_dtype, 0))) {
      return *out;
    }
  }
  decline("qgemm::_declined__quantized_linear", x, x_scales, x_zero_points, x_global_scale,
          address_of(x_format), weight, weight_scales, weight_zero_points, weight_global_scale,
          address_of(format), k, bias, address_of(activation), out_dtype);
  return declined_result();
}

MaybeTensor try_prepacked(const Arguments& given, const View& channel_scales,
                          const WeightLayout& layout, int64_t k, const Name& activation,
                          MaybeDtype dtype) {
  const auto& [x, data, records, bias] = given;
  if (!runs_here({}, {&x, &data, &records, &channel_scales, &bias})) return {};
  const int32_t out_dtype = dtype_or(dtype, x.dtype());
  const auto gemm = accept_prepacked(given, channel_scales, layout, activation, out_dtype);
  if (!gemm || gemm->k != k || !x.float_type()) return {};
  if (layout.fp8_tokens) return run(*gemm, x, out_dtype, /*asymmetric=*/false, /*pads=*/false);
  if (x.is_float32() || !suits_tma(*x.matrix(), 2)) return {};
  return run_alone(*gemm, x, out_dtype);
}

Tensor prepacked_linear(Tensor x, Tensor data, Tensor records, Tensor channel_scales,
                        MaybeTensor bias, MaybeString activation_name, StringHandle element_name,
                        int64_t group, bool fp8_tokens, int64_t k, MaybeDtype out_dtype) {
  const Name activation = take_name(activation_name), element = take_string(element_name);
  if (MaybeTensor out = try_prepacked({x, data, records, bias}, channel_scales,
                                      {*element, group, fp8_tokens}, k, activation, out_dtype)) {
    return *out;
  }
  decline("qgemm::_declined__prepacked_linear", x, data, records, channel_scales, bias,
          address_of(activation), address_of(element), group, fp8_tokens, k, out_dtype);
  return declined_result();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("_linear", TORCH_BOX(&linear));
  library.impl("_quantized_linear", TORCH_BOX(&quantized_linear));
  library.impl("_prepacked_linear", TORCH_BOX(&prepacked_linear));
}

}  // namespace qgemm::ops
