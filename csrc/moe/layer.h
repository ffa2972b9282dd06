// A whole MoE layer after its router: scatter, GEMM, gate, GEMM, combine.
#pragma once

#include "gemm/stage.h"
#include "moe/passes.h"

namespace qgemm::moe {

struct Layer {
  Routing routing;  // but for `ends` and `rows`
  Rows<const void> x;
  Rows<void> out;
  // Of each GEMM, only what describes the weights: n, k, operands, output, b, its scales, bias.
  GroupedGemm w13, w2;
  Gate gate;
  MxScales w13_stored, w2_stored;  // of MX weights that are not prepacked
};

struct LayerShape {
  int64_t choices;
  int experts, hidden, inner;
  Float tokens;
  bool weight_only;  // whether the GEMMs' inputs stay in 16 bits
  bool staged;       // whether its weights are MX's, as they are stored
};

int64_t workspace_bytes(const LayerShape& shape);

// `workspace` starts on 16 bytes.
void run(const Layer& layer, void* workspace, cudaStream_t stream);

}  // namespace qgemm::moe
