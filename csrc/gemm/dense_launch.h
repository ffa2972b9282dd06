#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"
#include "plan/plan.h"

namespace qgemm::dense {

void launch(const Gemm& gemm, const Plan& plan, int device, cudaStream_t stream);
void launch(const SparseGemm& sparse, const Plan& plan, int device, cudaStream_t stream);

}  // namespace qgemm::dense
