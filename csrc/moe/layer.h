// A whole MoE layer after its router: scatter, GEMM, gate, GEMM, combine.
#pragma once

#include "moe/passes.h"
#include "plan/plan.h"

namespace qgemm::moe {

struct Layer {
  Routing routing;  // but for `ends` and `rows`
  Rows<const void> x;
  Rows<void> out;
  // Of each GEMM, only what describes the weights: n, k, operands, output, b, its scales, bias.
  GroupedGemm w13, w2;
  Gate gate;
};

int64_t workspace_bytes(int choices, int experts, int hidden, int inner);

using Planner = const Plan& (*)(const Problem& problem, int device);

// What a run did, as bits: two GEMV kernels, or else what its first GEMM took on.
enum Route { kGemv = 1, kGathers = 2, kGates = 4 };

// `workspace` starts on 16 bytes, and `device` is current. Returns the Route.
int run(const Layer& layer, void* workspace, Planner planner, int device, cudaStream_t stream);

}  // namespace qgemm::moe
