#include "torch/mixed.h"

#include <stdexcept>

namespace qgemm::ops {
namespace {

bool is_contiguous(const View& view) {
  int64_t step = 1;
  for (int axis = view.rank - 1; axis >= 0; step *= view.size(axis--)) {
    if (view.size(axis) > 1 && view.stride(axis) != step) return false;
  }
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

bool accept_records(const View& records, Element element, int group, Gemm& gemm) {
  const int64_t span = record_span(group), rows = divide_up<int64_t>(gemm.k, span);
  const auto type = records.float_type();
  const int fields = group == 16 ? 4 : element == Element::kUint4 ? 2 : 1, last = records.rank - 1;
  const bool is_mx = group == 32 && (element == Element::kE2M1 || element >= Element::kE4M3);
  const bool has_bytes = records.dtype() == aoti_torch_dtype_uint8() && (is_mx || group == 16);
  if (!(has_bytes || (type && element != Element::kE2M1)) || !is_contiguous(records) ||
      records.size(last) != fields || records.size(last - 1) != round_up(gemm.n, 16) ||
      records.size(last - 2) != rows) {
    return false;
  }
  gemm.mixed.scales = {records.data,
                       type          ? ScaleType(*type)
                       : group == 16 ? ScaleType::kE4M3
                                     : ScaleType::kE8M0,
                       fields * (type ? bytes_of(*type) : 1),
                       span,
                       int(rows),
                       round_up(gemm.n, 16)};
  return true;
}

// For Python's Hopper backend. `a` holds 16-bit values, FP8 codes with a scale a row, or, with a
// `workspace`, perhaps MX codes of `a_element`.
void mixed_mm(Tensor out_tensor, MaybeTensor workspace, Tensor a_tensor, MaybeTensor a_scales,
              StringHandle a_element, Tensor data, Tensor records, MaybeTensor channel_scales,
              MaybeTensor bias, MaybeString activation, StringHandle element, int64_t group,
              int64_t k) {
  const View out(out_tensor), a(a_tensor);
  const std::string a_name = take_string(a_element), name = take_string(element);
  const Matrix tokens = a.matrix().value();
  const bool fp8_tokens = a_scales && !workspace;
  Gemm gemm{int(tokens.rows), 0, int(k)};
  gemm.output = a.float_type().value_or(Float::kBF16);
  gemm.epilogue.activation = take_activation(activation, /*gated=*/false);
  if (!accept_mixed({data, records, channel_scales}, {name, group, fp8_tokens}, gemm) ||
      !accept_bias(bias, gemm)) {
    throw std::invalid_argument("the weight's tensors are not in the layout that prepack gives");
  }
  gemm.a = {a.data, pitch_of(tokens)};
  gemm.out = {out.data, pitch_of(out.matrix().value())};
  gemm.output = out.float_type().value();
  if (fp8_tokens) gemm.epilogue.token_scale = vector_of<float>(a_scales);

  const OnDevice device(out.device);
  if (workspace) {
    const Staging staging{{a.data, gemm.a.pitch * (a_scales ? 1 : 2)},
                          mx_scales_of(a_scales),
                          element_named(a_name).value_or(Element{}),
                          mx_scales_of(records)};
    char* const space = static_cast<char*>(workspace->data_ptr());
    gemm.a = {space + staged_scale_bytes(1, gemm.n, k), staged_pitch(k)};
    stage(staging, gemm, space, device.stream());
  }
  launch(gemm, device.stream());
}

int64_t staging_workspace(int64_t m, int64_t n, int64_t k) {
  return staged_scale_bytes(1, n, k) + 2 * m * staged_pitch(k);
}

}  // namespace

bool accept_mixed(const MixedViews& weights, const WeightLayout& layout, Gemm& gemm) {
  const auto& [data, records, channel_scales] = weights;
  const auto element = element_named(layout.element);
  const int group = layout.group, last = data.rank - 1;
  const bool is_group = group == 0 || group == 16 || group == 32 || group == 64 || group == 128;
  if (!element || !is_group || (group == 16 && element != Element::kE2M1) || last < 1) return false;
  if (data.count == 0 || data.size(last - 1) > kLargestSize) return false;

  const int row_bytes = divide_up<int64_t>(int64_t(gemm.k) * bits_of(*element), 8);
  gemm.n = data.size(last - 1);
  gemm.mixed = {decoder_for(*element, layout.fp8_tokens, group), int(data.size(last))};
  gemm.operands = layout.fp8_tokens             ? Operands::kE4M3
                  : gemm.output == Float::kFP16 ? Operands::kFP16
                                                : Operands::kBF16;
  gemm.b = {data.data, pitch_of({data.data, gemm.n, data.size(last), data.stride(last - 1), 1})};
  if (channel_scales.absent()) return true;

  if (gemm.mixed.decoder == kNoDecoder || (group == 16 && layout.fp8_tokens) ||
      data.dtype() != aoti_torch_dtype_uint8() || !is_contiguous(data) ||
      data.size(last) != round_up(row_bytes, 16) || records.rank != data.rank + 1 ||
      channel_scales.rank != last || !channel_scales.is_float32() ||
      channel_scales.size(last - 1) != gemm.n) {
    return false;
  }
  gemm.epilogue.channel_scale = {static_cast<const float*>(channel_scales.data),
                                 channel_scales.stride(last - 1), channel_scales.stride(0)};
  return accept_records(records, *element, group, gemm);
}

MxScales mx_scales_of(const View& scales) {
  if (scales.absent()) return {};
  return {static_cast<const uint8_t*>(scales.data), scales.stride(scales.rank - 2),
          scales.stride(0)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "mixed_mm(Tensor(a!) out, Tensor(b!)? workspace, Tensor a, Tensor? a_scales, str a_element, "
      "Tensor data, Tensor records, Tensor? channel_scales, Tensor? bias, str? activation, "
      "str element, int group, int k) -> ()");
  library.def("staging_workspace(int m, int n, int k) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("mixed_mm", TORCH_BOX(&mixed_mm));
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("staging_workspace", TORCH_BOX(&staging_workspace));
}

}  // namespace qgemm::ops
