#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"
#include "plan/plan.h"

namespace qgemm::collective {

// Needs a problem with an aligned output and a plain epilogue.
template <Operands kOperands, Float kOutput>
void launch(const Gemm& gemm, const Plan& plan, cudaStream_t stream);

}  // namespace qgemm::collective
