// qgemm._plan: the planner for tests, sweeps and calibration. It needs no GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "plan/catalogue.h"
#include "plan/cost.h"
#include "plan/plan.h"

namespace py = pybind11;
using namespace py::literals;
using namespace qgemm;

namespace {

// The kind of tile and its size, the cluster, and the occupancy: "unswapped 128x256 2x1x1 alone".
std::string key_of(const Plan& plan) {
  constexpr const char* kOccupancies[] = {"alone", "room", "paired"};
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const Tile& tile = kernel.tile;
  const char* kind = kernel.family == Family::kCutlass ? "cutlass"
                     : tile.consumers > 1              ? "ping-pong"
                     : tile.swapped                    ? "swapped"
                                                       : "unswapped";
  return py::str("{} {}x{} {}x{}x{} {}")
      .format(kind, tile.tokens(), tile.channels(), plan.cluster_tokens, plan.cluster_channels,
              plan.split, kOccupancies[int(plan.occupancy)]);
}

}  // namespace

PYBIND11_MODULE(_plan, module) {
  py::enum_<Operands>(module, "Operands")
      .value("e4m3", Operands::kE4M3)
      .value("int8", Operands::kInt8)
      .value("e4m3_e5m2", Operands::kE4M3xE5M2)
      .value("e5m2_e4m3", Operands::kE5M2xE4M3)
      .value("e5m2", Operands::kE5M2)
      .value("fp16", Operands::kFP16)
      .value("bf16", Operands::kBF16);
  py::enum_<Float>(module, "Float")
      .value("bfloat16", Float::kBF16)
      .value("float16", Float::kFP16)
      .value("float32", Float::kFP32)
      .value("float8_e4m3fn", Float::kE4M3)
      .value("float8_e5m2", Float::kE5M2)
      .value("int32", Float::kInt32);

  py::class_<Tile>(module, "Tile")
      .def_readonly("swapped", &Tile::swapped)
      .def_readonly("warpgroups", &Tile::warpgroups)
      .def_readonly("mma_tiles", &Tile::mma_tiles)
      .def_readonly("width", &Tile::width)
      .def_readonly("consumers", &Tile::consumers)
      .def_readonly("promoted", &Tile::promoted)
      .def_readonly("grouped", &Tile::grouped)
      .def_readonly("sparse", &Tile::sparse)
      .def_readonly("extended", &Tile::extended)
      .def_property_readonly("tokens", &Tile::tokens)
      .def_property_readonly("channels", &Tile::channels);
  py::class_<KernelSpec>(module, "Kernel")
      .def_property_readonly(
          "cutlass", [](const KernelSpec& kernel) { return kernel.family == Family::kCutlass; })
      .def_readonly("operands", &KernelSpec::operands)
      .def_readonly("tile", &KernelSpec::tile)
      .def_readonly("output", &KernelSpec::output)
      .def_readonly("decoder", &KernelSpec::decoder);
  module.attr("CATALOGUE") = kCatalogue;
  module.def(
      "decoder_for",
      [](std::string_view element, bool fp8_tokens, int group) {
        return decoder_for(element_named(element).value(), fp8_tokens, group);
      },
      "element"_a, "fp8_tokens"_a, "group"_a, "A Problem's decoder, for a prepacked layout.");

  py::class_<Problem>(module, "Problem")
      .def(py::init<int, int, int, Operands, Float, bool, bool, bool, int, int, bool, int, bool,
                    bool, int, bool>(),
           "m"_a, "n"_a, "k"_a, "operands"_a = Operands::kE4M3, "output"_a = Float::kBF16,
           "promoted"_a = false, "aligned_output"_a = true, "plain_epilogue"_a = true,
           "groups"_a = 0, "expected_rows"_a = 0, "sparse"_a = false, "decoder"_a = kNoDecoder,
           "invariant"_a = false, "extended"_a = false, "group_rows"_a = 0,
           "requantized"_a = false);
  py::class_<Device>(module, "Device")
      .def(py::init<std::array<int, kLargestCluster>, double, double>(), "clusters"_a,
           "bandwidth"_a = 1.0, "tensor_rate"_a = 1.0);
  py::class_<Pin>(module, "Pin")
      .def(py::init<int, int, int, int, int>(), "kernel"_a = Pin::kAny,
           "cluster_tokens"_a = Pin::kAny, "cluster_channels"_a = Pin::kAny, "split"_a = Pin::kAny,
           "occupancy"_a = Pin::kAny);
  py::class_<Plan>(module, "Plan")
      .def_readonly("kernel", &Plan::kernel)
      .def_readonly("split", &Plan::split)
      .def_readonly("stages", &Plan::stages)
      .def_readonly("clusters", &Plan::clusters)
      .def_property_readonly("cluster_tiles",
                             [](const Plan& plan) { return plan.raster.cluster_tiles(); })
      .def_property_readonly(
          "pin",
          [](const Plan& plan) {
            return py::make_tuple(plan.kernel, plan.cluster_tokens, plan.cluster_channels,
                                  plan.split, int(plan.occupancy));
          },
          "The fields of the Pin that leaves only this plan.")
      .def_property_readonly("name", &key_of, "A short key that outlives changes to the catalogue.")
      .def("__str__", &describe);

  module.def("candidates", &candidates, "problem"_a, "device"_a, "pin"_a = Pin{});
  module.def("choose", &choose, "problem"_a, "device"_a, "pin"_a = Pin{});
  module.def(
      "estimates",
      [](const std::vector<Plan>& plans, const Problem& problem, const Device& device,
         std::optional<std::array<double, sizeof(Costs) / sizeof(double)>> constants) {
        Costs costs = fitted_costs();
        if (constants) std::memcpy(&costs, constants->data(), sizeof(costs));
        std::vector<double> times;
        for (const Plan& plan : plans) times.push_back(estimate(plan, problem, device, costs));
        return times;
      },
      "plans"_a, "problem"_a, "device"_a, "constants"_a = py::none(),
      "Each plan's microseconds, under the built-in constants or others in the same order.");
}
