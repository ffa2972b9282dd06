// The grouped GEMM and the MoE layer, for Python's Hopper backend, which has checked each call
// and brought its tensors to the layouts that the kernels read.
#include <algorithm>
#include <stdexcept>

#include "cutlass/ptr_array/launch.h"
#include "moe/layer.h"
#include "torch/mixed.h"
#include "torch/routing.h"

namespace qgemm::ops {
namespace {

// Completes a GEMM whose weights [E, N, ...] it describes. `bias` is [E, N].
GroupedGemm with_groups(const Gemm& gemm, const View& weights, const View& bias) {
  const int groups = weights.size(0);
  GroupedGemm grouped{gemm, groups, groups > 1 ? weights.stride(0) : gemm.n * gemm.b.pitch};
  if (!bias.absent()) {
    grouped.gemm.epilogue.bias = {bias.data, bias.stride(1), bias.stride(0)};
    grouped.gemm.epilogue.bias_type = bias.float_type().value();
  }
  return grouped;
}

// `weights` is [E, N, K], and `scales` [E, N], [E, N / 128, K / 128] or absent.
GroupedGemm grouped_gemm_of(const View& weights, const View& scales, const View& bias,
                            Float output) {
  Gemm gemm{0, int(weights.size(1)), int(weights.size(2))};
  gemm.operands = operands_of(weights.code(), weights.code()).value();
  gemm.output = output;
  gemm.b = {weights.data, pitch_of({weights.data, gemm.n, gemm.k, weights.stride(1), 1})};

  const auto* const first_scale = static_cast<const float*>(scales.data);
  if (scales.rank == 3) {
    gemm.channel_blocks = {first_scale, scales.stride(1), scales.stride(2), scales.stride(0)};
  } else if (!scales.absent()) {
    gemm.epilogue.channel_scale = {first_scale, scales.stride(1), scales.stride(0)};
  }
  return with_groups(gemm, weights, bias);
}

GroupedGemm grouped_gemm_of(const MixedViews& weights, const WeightLayout& layout, const View& bias,
                            int k, Float output) {
  Gemm gemm{0, 0, k};
  gemm.output = output;
  if (!accept_mixed(weights, layout, gemm)) {
    throw std::invalid_argument("the experts' tensors are not in the layout that prepack gives");
  }
  return with_groups(gemm, weights.data, bias);
}

void place_rows(const View& a, const View& out, Gemm& gemm) {
  gemm.m = a.size(0);
  gemm.a = {a.data, pitch_of(a.matrix().value())};
  gemm.out = {out.data, pitch_of(out.matrix().value())};
}

// Strides need the ptr-array kernel's `workspace`. Without `own_kernel`, it takes every group.
void grouped_mm(Tensor out_tensor, Tensor a_tensor, Tensor weights, Tensor a_scales_tensor,
                Tensor scales, Tensor bounds, MaybeTensor problem_sizes, MaybeTensor bias,
                MaybeTensor a_strides, MaybeTensor b_strides, MaybeTensor c_strides,
                MaybeTensor workspace, bool own_kernel) {
  const View out(out_tensor), a(a_tensor), a_scales(a_scales_tensor);
  GroupedGemm grouped = grouped_gemm_of(weights, scales, bias, out.float_type().value());
  Gemm& gemm = grouped.gemm;
  place_rows(a, out, gemm);
  grouped.expected_rows = gemm.m;
  if (gemm.channel_blocks.data) {
    gemm.token_blocks = block_scales_of(a_scales.matrix().value());
  } else {
    gemm.epilogue.token_scale = vector_of<float>(a_scales);
  }
  grouped.bounds = indices_of(bounds);
  grouped.problem_sizes = static_cast<const int32_t*>(View(problem_sizes).data);
  grouped.clears_rest = !problem_sizes;
  grouped.strides = {indices_of(a_strides), indices_of(b_strides), indices_of(c_strides)};

  const OnDevice device(out.device);
  if (own_kernel) launch(grouped, device.stream());
  if (!workspace) return;
  const auto taken = own_kernel ? ptr_array::Taken::kStrided : ptr_array::Taken::kAll;
  ptr_array::launch(grouped, taken, workspace->data_ptr(), device.stream());
}

// A batch, or with `counts` masked groups. What belongs to tokens has E * M rows, but for block
// scales, which are [E, M, K / 128].
void batched_mm(Tensor out_tensor, Tensor a_tensor, Tensor weights, MaybeTensor a_scales_tensor,
                MaybeTensor scales, MaybeTensor bias, MaybeTensor column_sums_tensor,
                MaybeTensor zero_points, MaybeString activation, bool fast_accum,
                MaybeTensor row_bias, MaybeTensor residual, MaybeTensor out_scale,
                MaybeTensor counts, int64_t expected_rows) {
  const View out(out_tensor), a(a_tensor), a_scales(a_scales_tensor), sums(column_sums_tensor);
  GroupedGemm grouped = grouped_gemm_of(weights, scales, bias, out.result_type().value());
  Gemm& gemm = grouped.gemm;
  gemm.epilogue.activation = take_activation(activation, /*gated=*/false);
  place_rows(a, out, gemm);
  grouped.group_rows = gemm.m / grouped.groups;
  grouped.bounds = indices_of(counts);
  grouped.expected_rows = std::min<int64_t>(expected_rows, grouped.group_rows) * grouped.groups;
  if (gemm.channel_blocks.data) {
    const int64_t stride = a_scales.stride(1), apart = a_scales.stride(0);
    gemm.token_blocks = {static_cast<const float*>(a_scales.data), stride, a_scales.stride(2),
                         grouped.groups > 1 ? apart - grouped.group_rows * stride : 0};
  } else {
    gemm.epilogue.token_scale = vector_of<float>(a_scales);
  }
  if (!sums.absent()) {
    gemm.epilogue.column_sum = {static_cast<const int32_t*>(sums.data), sums.stride(1),
                                sums.stride(0)};
    gemm.epilogue.zero_point = vector_of<int32_t>(zero_points);
  }
  gemm.fast_accum = fast_accum;
  gemm.extras = extras_of(row_bias, residual, out_scale);

  launch(grouped, OnDevice(out.device).stream());
}

int64_t moe_workspace(int64_t choices, int64_t experts, int64_t hidden, int64_t inner, bool float16,
                      bool weight_only, bool staged) {
  return moe::workspace_bytes({choices, int(experts), int(hidden), int(inner),
                               float16 ? Float::kFP16 : Float::kBF16, weight_only, staged});
}

// With an `element`, the weights are mixed-input ones, and their scales are MixedViews' `records`.
// A limit of 0 is none.
void fused_moe(Tensor out_tensor, Tensor workspace, Tensor x_tensor, Tensor w13, Tensor w13_scales,
               MaybeTensor w13_bias, Tensor w2, Tensor w2_scales, MaybeTensor w2_bias,
               Tensor topk_weights, Tensor topk_ids, MaybeTensor expert_map,
               StringHandle activation, MaybeTensor w13_channel_scales,
               MaybeTensor w2_channel_scales, MaybeString element, int64_t w13_group,
               int64_t w2_group, bool fp8_tokens, bool gated, double gate_limit, double up_limit,
               int64_t clamp, bool weighted_inputs) {
  const View out(out_tensor), x(x_tensor);
  const Float type = x.float_type().value();
  moe::Layer layer{};
  layer.x = {x.data, x.stride(0)};
  layer.out = {out.data, out.stride(0)};
  layer.gate = {take_activation(activation, /*gated=*/true), gated};
  if (gate_limit > 0) layer.gate.gate_limit = gate_limit;
  if (up_limit > 0) layer.gate.up_limit = up_limit;
  layer.gate.clamp = moe::Clamp(clamp);
  if (element) {
    const std::string name = take_string(*element);
    layer.w13 = grouped_gemm_of({w13, w13_scales, w13_channel_scales},
                                {name, w13_group, fp8_tokens}, w13_bias, x.size(1), type);
    layer.w2 = grouped_gemm_of({w2, w2_scales, w2_channel_scales}, {name, w2_group, fp8_tokens},
                               w2_bias, layer.w13.gemm.n / (gated ? 2 : 1), type);
    if (!w13_channel_scales) {
      layer.w13_stored = mx_scales_of(w13_scales), layer.w2_stored = mx_scales_of(w2_scales);
    }
  } else {
    layer.w13 = grouped_gemm_of(w13, w13_scales, w13_bias, type);
    layer.w2 = grouped_gemm_of(w2, w2_scales, w2_bias, type);
  }
  layer.routing = routing_of(topk_ids, expert_map, topk_weights, layer.w13.groups);
  layer.routing.weighted_inputs = weighted_inputs;

  moe::run(layer, workspace.data_ptr(), OnDevice(out.device).stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "grouped_mm(Tensor(a!) out, Tensor a, Tensor weights, Tensor a_scales, Tensor scales, "
      "Tensor bounds, Tensor? problem_sizes, Tensor? bias, Tensor? a_strides=None, "
      "Tensor? b_strides=None, Tensor? c_strides=None, Tensor(b!)? workspace=None, "
      "bool own_kernel=True) -> ()");
  library.def(
      "batched_mm(Tensor(a!) out, Tensor a, Tensor weights, Tensor? a_scales, Tensor? scales, "
      "Tensor? bias, Tensor? column_sums, Tensor? zero_points, str? activation, bool fast_accum, "
      "Tensor? row_bias, Tensor? residual, Tensor? out_scale, Tensor? counts, "
      "int expected_rows) -> ()");
  library.def(
      "moe_workspace(int choices, int experts, int hidden, int inner, bool float16, "
      "bool weight_only=False, bool staged=False) -> int");
  library.def(
      "fused_moe(Tensor(a!) out, Tensor(b!) workspace, Tensor x, Tensor w13, Tensor w13_scales, "
      "Tensor? w13_bias, Tensor w2, Tensor w2_scales, Tensor? w2_bias, Tensor topk_weights, "
      "Tensor topk_ids, Tensor? expert_map, str activation, Tensor? w13_channel_scales=None, "
      "Tensor? w2_channel_scales=None, str? element=None, int w13_group=0, int w2_group=0, "
      "bool fp8_tokens=False, bool gated=True, float gate_limit=0., float up_limit=0., "
      "int clamp=0, bool weighted_inputs=False) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("grouped_mm", TORCH_BOX(&grouped_mm));
  library.impl("batched_mm", TORCH_BOX(&batched_mm));
  library.impl("fused_moe", TORCH_BOX(&fused_moe));
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("moe_workspace", TORCH_BOX(&moe_workspace));
}

}  // namespace qgemm::ops
