// The product and the MoE layer with MX weights, for Python's Hopper backend, which has checked
// each call and brought its tensors to the layouts that the kernels read.
#include <stdexcept>

#include "mx/layer.h"
#include "torch/gemm.h"
#include "torch/routing.h"

namespace qgemm::ops {
namespace {

mx::Element element_named(std::string_view name) {
  const auto found = std::find(std::begin(mx::kElementNames), std::end(mx::kElementNames), name);
  if (found == std::end(mx::kElementNames)) {
    throw std::invalid_argument("the native MX kernels have no element " + std::string(name));
  }
  return mx::Element(found - mx::kElementNames);
}

// The rows of the last two axes. The pitch of a single row is never used, but must be legal.
Rows<const uint8_t> bytes_of(const View& view) {
  if (view.absent()) return {};
  const int64_t size = view.float_type() ? 2 : 1, axis = view.rank - 2;
  const int64_t pitch =
      pitch_of({view.data, view.size(axis), view.size(axis + 1), view.stride(axis), 1});
  return {static_cast<const uint8_t*>(view.data), pitch * size};
}

// `element` names that of MX codes. Tokens without scales are 16-bit values.
mx::Source source_of(const View& x, const View& scales, std::string_view element, int k) {
  return {int(x.size(0)),
          k,
          bytes_of(x),
          bytes_of(scales),
          scales.absent() ? mx::Element{} : element_named(element),
          x.float_type() == Float::kFP16};
}

// `codes` and `scales` are matrices and `bias` is a vector, or each has an axis for groups first.
mx::Product product_of(const View& codes, const View& scales, mx::Element element, const View& bias,
                       int k) {
  const bool grouped = codes.rank == 3;
  mx::Product product{};
  product.groups = grouped ? codes.size(0) : 1;
  product.n = codes.size(grouped);
  product.k = k;
  mx::Coded& weights = product.weights = {element, bytes_of(codes), bytes_of(scales)};
  weights.codes_stride = product.groups > 1 ? codes.stride(0) : product.n * weights.codes.pitch;
  weights.scales_stride = scales.stride(0);
  if (!bias.absent()) {
    product.bias = {bias.data, bias.stride(grouped)};
    product.bias_stride = bias.stride(0);
    product.bias_type = bias.float_type().value();
  }
  return product;
}

void mx_mm(Tensor out_tensor, MaybeTensor staged_tensor, Tensor a, MaybeTensor a_scales,
           StringHandle a_element, Tensor b, Tensor b_scales, StringHandle b_element,
           MaybeTensor bias, int64_t k, bool accumulate) {
  const View out(out_tensor), staged(staged_tensor);
  const mx::Source x = source_of(a, a_scales, take_string(a_element), k);
  mx::Product product = product_of(b, b_scales, element_named(take_string(b_element)), bias, k);
  product.m = x.m;
  product.tokens = {x.bytes.data, x.bytes.pitch / 2};
  product.staged = !staged.absent();
  product.halved = x.halved;
  product.out = {out.data, out.stride(0)};
  product.output = out.float_type().value();
  product.accumulate = accumulate;

  const OnDevice device(out.device);
  if (product.staged) {
    mx::stage({x, product.weights.element, staged.data}, device.stream());
    product.tokens = {staged.data, mx::staged_pitch(product.weights.element, k)};
  }
  mx::multiply(product, product.problem(), device.stream());
}

void mx_decode(Tensor out_tensor, Tensor codes, Tensor scales, StringHandle element, int64_t k) {
  const View out(out_tensor);
  const OnDevice device(out.device);
  mx::decode(source_of(codes, scales, take_string(element), k), {out.data, out.stride(0)},
             device.stream());
}

int64_t mx_staged_pitch(StringHandle element, int64_t k) {
  return mx::staged_pitch(element_named(take_string(element)), k);
}

int64_t mx_moe_workspace(int64_t choices, int64_t experts, int64_t hidden, int64_t inner,
                         bool halved) {
  return mx::workspace_bytes(choices, experts, hidden, inner, halved);
}

void mx_moe(Tensor out_tensor, Tensor workspace, Tensor x_tensor, Tensor w13, Tensor w13_scales,
            MaybeTensor w13_bias, Tensor w2, Tensor w2_scales, MaybeTensor w2_bias,
            Tensor topk_weights, Tensor topk_ids, MaybeTensor expert_map, StringHandle activation) {
  const View out(out_tensor), x(x_tensor);
  mx::Layer layer{};
  layer.x = source_of(x, MaybeTensor(), "", x.size(1));
  layer.out = {out.data, out.stride(0)};
  layer.w13 = product_of(w13, w13_scales, mx::Element::kE2M1, w13_bias, x.size(1));
  layer.w13.n /= 2;
  layer.w2 = product_of(w2, w2_scales, mx::Element::kE2M1, w2_bias, layer.w13.n);
  layer.w2.output = x.float_type().value();
  layer.gate = take_activation(activation, /*gated=*/true);
  layer.routing = routing_of(topk_ids, expert_map, topk_weights, layer.w13.groups);

  const OnDevice device(out.device);
  mx::run(layer, workspace.data_ptr(), device.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "mx_mm(Tensor(a!) out, Tensor(b!)? staged, Tensor a, Tensor? a_scales, str a_element, "
      "Tensor b, Tensor b_scales, str b_element, Tensor? bias, int k, bool accumulate) -> ()");
  library.def("mx_decode(Tensor(a!) out, Tensor codes, Tensor scales, str element, int k) -> ()");
  library.def("mx_staged_pitch(str element, int k) -> int");
  library.def(
      "mx_moe_workspace(int choices, int experts, int hidden, int inner, bool halved) -> int");
  library.def(
      "mx_moe(Tensor(a!) out, Tensor(b!) workspace, Tensor x, Tensor w13, Tensor w13_scales, "
      "Tensor? w13_bias, Tensor w2, Tensor w2_scales, Tensor? w2_bias, Tensor topk_weights, "
      "Tensor topk_ids, Tensor? expert_map, str activation) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("mx_mm", TORCH_BOX(&mx_mm));
  library.impl("mx_decode", TORCH_BOX(&mx_decode));
  library.impl("mx_moe", TORCH_BOX(&mx_moe));
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("mx_staged_pitch", TORCH_BOX(&mx_staged_pitch));
  library.impl("mx_moe_workspace", TORCH_BOX(&mx_moe_workspace));
}

}  // namespace qgemm::ops
