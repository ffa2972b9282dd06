// What Python asks of the native library: its names and limits, and the controls that `explain`,
// tests and sweeps use.
#include <map>
#include <stdexcept>

#include "gemm/launch.h"
#include "moe/passes.h"
#include "quantize/fused.h"
#include "router/router.h"
#include "sm90/device.h"
#include "sm90/launch.h"
#include "torch/abi/dispatch.h"

namespace qgemm::ops {
namespace {

int64_t limit(StringHandle name) {
  static const std::map<std::string, int64_t> kLimits{{"groups", kMostGroups},
                                                      {"router_experts", kMostRouterExperts},
                                                      {"router_choices", kMostRouterChoices},
                                                      {"router_tokens", kMostRouterTokens},
                                                      {"norm_row", kLongestNorm},
                                                      {"gate_row", kLongestGate},
                                                      {"topk", moe::kMostTopk},
                                                      {"moe_row", moe::kLongestRow},
                                                      {"size", kLargestSize}};
  return kLimits.at(take_string(name));
}

std::string activations(bool gated) {
  std::string names;
  Activations::for_each([&](auto formula, Activation) {
    if (gated || formula.kPointwise) (names += names.empty() ? "" : " ") += formula.kName;
  });
  return names;
}

const Device& planned_for(int64_t device) {
  if (!is_hopper(device)) throw std::invalid_argument("the device is not a Hopper card");
  const OnDevice guard(device);
  return current_context().device;
}

// How many clusters of each size fit on a device at once.
std::vector<int64_t> device_clusters(int64_t device) {
  const auto& clusters = planned_for(device).clusters;
  return {clusters.begin(), clusters.end()};
}

std::vector<double> device_rates(int64_t device) {
  const Device& card = planned_for(device);
  return {card.bandwidth, card.tensor_rate};
}

void pin(std::vector<int64_t> fields) {
  fields.resize(7, Pin::kAny);
  PlanCache::pin({int(fields[0]), int(fields[1]), int(fields[2]), int(fields[3]), int(fields[4]),
                  int(fields[5]), int(fields[6])});
}

void set_batch_invariant(bool on) { batch_invariant = on; }

void prefer_collectives(bool on) { prefers_collectives = on; }

thread_local std::string launched;

void start_trace() { launch_trace = &launched; }

std::string stop_trace() {
  launch_trace = nullptr;
  return std::exchange(launched, {});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def("limit(str name) -> int");
  library.def("activations(bool gated) -> str");
  library.def("driver_obstacle() -> str");
  library.def("device_clusters(int device) -> int[]");
  library.def("device_rates(int device) -> float[]");
  library.def("divert(bool to_python) -> ()");
  library.def("set_batch_invariant(bool on) -> ()");
  library.def("prefer_collectives(bool on) -> ()");
  library.def("pin(int[] fields) -> ()");
  library.def("start_trace() -> ()");
  library.def("stop_trace() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("limit", TORCH_BOX(&limit));
  library.impl("activations", TORCH_BOX(&activations));
  library.impl("driver_obstacle", TORCH_BOX(&driver_obstacle));
  library.impl("device_clusters", TORCH_BOX(&device_clusters));
  library.impl("device_rates", TORCH_BOX(&device_rates));
  library.impl("divert", TORCH_BOX(&divert));
  library.impl("set_batch_invariant", TORCH_BOX(&set_batch_invariant));
  library.impl("prefer_collectives", TORCH_BOX(&prefer_collectives));
  library.impl("pin", TORCH_BOX(&pin));
  library.impl("start_trace", TORCH_BOX(&start_trace));
  library.impl("stop_trace", TORCH_BOX(&stop_trace));
}

}  // namespace qgemm::ops
