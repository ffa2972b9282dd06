// An MoE layer's router, in one launch. Python's Router states its arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"

namespace qgemm {

// A warp holds a token's experts, and a lane each of its groups and choices.
constexpr int kMostRouterExperts = 512, kMostRouterChoices = 32;

// Each eight tokens read all the weights, so with more than this a GEMM of its own is faster.
constexpr int kMostRouterTokens = 256;

struct ExpertBias {
  Vector<void> values;
  Float type = Float::kFP32;
};

struct Router {
  int tokens, hidden, experts, topk;
  Rows<const void> x;  // the logits, if there is no weight
  Float x_type;
  Rows<const void> weight;  // 16-bit as x is. The rows of both start and end on 16 bytes.
  ExpertBias logit_bias, score_bias;
  bool softmax, renormalize;
  int groups, topk_groups;
  float scale;
  float* weights;  // [tokens, topk]
  int32_t* ids;
};

void launch_router(const Router& router, cudaStream_t stream);

}  // namespace qgemm
