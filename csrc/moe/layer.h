// A whole MoE layer after its router: scatter, GEMM, gate, GEMM, combine.
#pragma once

#include "moe/passes.h"

namespace qgemm::moe {

struct Layer {
  Routing routing;  // but for `ends` and `rows`
  Rows<const void> x;
  Rows<void> out;
  // Of each GEMM, only what describes the weights: n, k, operands, output, b, its scales, bias.
  GroupedGemm w13, w2;
  Activation gate;
};

int64_t workspace_bytes(int choices, int experts, int hidden, int inner, Float tokens);

// `workspace` starts on 16 bytes.
void run(const Layer& layer, void* workspace, cudaStream_t stream);

}  // namespace qgemm::moe
