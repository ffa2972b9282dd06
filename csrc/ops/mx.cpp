// The product and the MoE layer with MX weights, for Python's Hopper backend, which has checked
// each call and brought its tensors to the layouts that the kernels read.
#include <map>
#include <tuple>
#include <utility>

#include "kernels/common/device.h"
#include "kernels/mx/layer.h"
#include "ops/product.h"

namespace qgemm::ops {
namespace {

constexpr size_t kMostPlans = 1 << 16;

// Each thread has its own, so a call takes no lock.
struct Plans {
  std::map<std::tuple<mx::Element, int, int, int, bool, int, int, int>, mx::Plan> known;
  mx::Plan recent[2] = {};  // the last first
  mx::Pin pin;
};
thread_local Plans plans;

mx::Plan plan_mx(const mx::Problem& problem, int device) {
  Plans& mine = plans;
  if (mine.known.size() == kMostPlans) mine.known.clear();
  const auto& [element, rows, n, k, staged, groups, most_rows] = problem;
  const std::tuple key{element, rows, n, k, staged, groups, most_rows, device};
  auto found = mine.known.find(key);
  if (found == mine.known.end()) {
    found = mine.known.emplace(key, mx::choose(problem, traits_of(device), mine.pin)).first;
  }
  mine.recent[1] = std::exchange(mine.recent[0], found->second);
  return found->second;
}

// Narrows this thread's choice, for tests and sweeps.
void pin_mx(std::vector<int64_t> fields) {
  fields.resize(3, Pin::kAny);
  plans = {{}, {}, {int(fields[0]), int(fields[1]), int(fields[2])}};
}

std::string last_mx_plan(bool before) { return mx::describe(plans.recent[before]); }

mx::Element element_of(const View& codes) {
  if (codes.code() == Code::kE4M3) return mx::Element::kE4M3;
  return codes.code() == Code::kE5M2 ? mx::Element::kE5M2 : mx::Element::kE2M1;
}

// The rows of the last two axes. The pitch of a single row is never used, but must be legal.
Rows<const uint8_t> bytes_of(const View& view) {
  if (view.absent()) return {};
  const int64_t size = view.float_type() ? 2 : 1, axis = view.rank - 2;
  const int64_t pitch =
      pitch_of({view.data, view.size(axis), view.size(axis + 1), view.stride(axis), 1});
  return {static_cast<const uint8_t*>(view.data), pitch * size};
}

mx::Source source_of(const View& x, const View& scales, int k) {
  return {int(x.size(0)), k,
          bytes_of(x),    bytes_of(scales),
          element_of(x),  x.float_type() == Float::kFP16};
}

// `codes` and `scales` are matrices and `bias` is a vector, or each has an axis for groups first.
mx::Product product_of(const View& codes, const View& scales, const View& bias, int k) {
  const bool grouped = codes.rank == 3;
  mx::Product product{};
  product.groups = grouped ? codes.size(0) : 1;
  product.n = codes.size(grouped);
  product.k = k;
  mx::Coded& weights = product.weights = {element_of(codes), bytes_of(codes), bytes_of(scales)};
  weights.codes_stride = product.groups > 1 ? codes.stride(0) : product.n * weights.codes.pitch;
  weights.scales_stride = scales.stride(0);
  if (!bias.absent()) {
    product.bias = {bias.data, bias.stride(grouped)};
    product.bias_stride = bias.stride(0);
    product.bias_type = bias.float_type().value();
  }
  return product;
}

moe::Routing routing_of(const View& ids, const View& map, const View& weights, int experts) {
  moe::Routing routing{int(ids.size(0)), int(ids.size(1)), experts, {ids.data, 1, !ids.is_int32()}};
  if (!map.absent()) routing.map = {map.data, map.stride(0), !map.is_int32()};
  routing.map_size = map.count;
  routing.weights = static_cast<const float*>(weights.data);
  return routing;
}

void mx_mm(Tensor out_tensor, MaybeTensor staged_tensor, Tensor a, MaybeTensor a_scales, Tensor b,
           Tensor b_scales, MaybeTensor bias, int64_t k, bool accumulate) {
  const View out(out_tensor), staged(staged_tensor);
  const mx::Source x = source_of(a, a_scales, k);
  mx::Product product = product_of(b, b_scales, bias, k);
  product.m = x.m;
  product.tokens = {x.bytes.data, x.bytes.pitch / 2};
  product.staged = !staged.absent();
  product.halved = x.halved;
  product.out = {out.data, out.stride(0)};
  product.output = out.float_type().value();
  product.accumulate = accumulate;

  const OnDevice device(out.device);
  const mx::Plan plan = plan_mx(product.problem(), device.index());
  if (product.staged) {
    mx::stage({x, product.weights.element, staged.data}, device.stream());
    product.tokens = {staged.data, mx::staged_pitch(product.weights.element, k)};
  }
  mx::multiply(product, plan, device.index(), device.stream());
}

void mx_decode(Tensor out_tensor, Tensor codes, Tensor scales, int64_t k) {
  const View out(out_tensor);
  const OnDevice device(out.device);
  mx::decode(source_of(codes, scales, k), {out.data, out.stride(0)}, device.stream());
}

int64_t mx_moe_workspace(int64_t choices, int64_t experts, int64_t hidden, int64_t inner,
                         bool halved) {
  return mx::workspace_bytes(choices, experts, hidden, inner, halved);
}

void mx_moe(Tensor out_tensor, Tensor workspace, Tensor x_tensor, Tensor w13, Tensor w13_scales,
            MaybeTensor w13_bias, Tensor w2, Tensor w2_scales, MaybeTensor w2_bias,
            Tensor topk_weights, Tensor topk_ids, MaybeTensor expert_map, int64_t gate) {
  const View out(out_tensor), x(x_tensor), ids(topk_ids), map(expert_map);
  mx::Layer layer{};
  layer.x = source_of(x, MaybeTensor(), x.size(1));
  layer.out = {out.data, out.stride(0)};
  layer.w13 = product_of(w13, w13_scales, w13_bias, x.size(1));
  layer.w13.n /= 2;
  layer.w2 = product_of(w2, w2_scales, w2_bias, layer.w13.n);
  layer.w2.output = x.float_type().value();
  layer.gate = moe::Gate(gate);
  layer.routing = routing_of(ids, map, topk_weights, layer.w13.groups);

  const OnDevice device(out.device);
  mx::run(layer, workspace.data_ptr(), plan_mx, device.index(), device.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "mx_mm(Tensor(a!) out, Tensor(b!)? staged, Tensor a, Tensor? a_scales, Tensor b, "
      "Tensor b_scales, Tensor? bias, int k, bool accumulate) -> ()");
  library.def("mx_decode(Tensor(a!) out, Tensor codes, Tensor scales, int k) -> ()");
  library.def(
      "mx_moe_workspace(int choices, int experts, int hidden, int inner, bool halved) -> int");
  library.def(
      "mx_moe(Tensor(a!) out, Tensor(b!) workspace, Tensor x, Tensor w13, Tensor w13_scales, "
      "Tensor? w13_bias, Tensor w2, Tensor w2_scales, Tensor? w2_bias, Tensor topk_weights, "
      "Tensor topk_ids, Tensor? expert_map, int gate) -> ()");
  library.def("pin_mx(int[] fields) -> ()");
  library.def("last_mx_plan(bool before=False) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("mx_mm", TORCH_BOX(&mx_mm));
  library.impl("mx_decode", TORCH_BOX(&mx_decode));
  library.impl("mx_moe", TORCH_BOX(&mx_moe));
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("mx_moe_workspace", TORCH_BOX(&mx_moe_workspace));
  library.impl("pin_mx", TORCH_BOX(&pin_mx));
  library.impl("last_mx_plan", TORCH_BOX(&last_mx_plan));
}

}  // namespace qgemm::ops
