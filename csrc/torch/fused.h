// Builds a fused quantizer's launch from tensors, for its own ops and for the MLP.
#pragma once

#include "quantize/fused.h"
#include "torch/abi/dispatch.h"

namespace qgemm::ops {

// Whether the kernels can follow them. `residual` may be absent.
bool accept_norm(const View& x, const View& weight, double eps, const View& residual, Norm& norm);

}  // namespace qgemm::ops
