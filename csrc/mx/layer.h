// An MoE layer with MXFP4 experts: scatter, product with the gate, product, combine.
#pragma once

#include "mx/staging.h"

namespace qgemm::mx {

struct Layer {
  moe::Routing routing;  // but for `ends` and `rows`
  Source x;
  Rows<void> out;
  // Of each product, only n, k, `output`, and the weights with their groups and bias.
  Product w13, w2;
  Activation gate;
};

int64_t workspace_bytes(int choices, int experts, int hidden, int inner, bool halved);

// `workspace` starts on 16 bytes.
void run(const Layer& layer, void* workspace, cudaStream_t stream);

}  // namespace qgemm::mx
