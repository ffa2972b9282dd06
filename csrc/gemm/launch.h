// From a GEMM's pointers to the kernel that a plan names.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"
#include "plan/plan.h"

namespace qgemm {

// What the planner needs to know of `gemm`.
Problem problem_of(const Gemm& gemm);
Problem problem_of(const SparseGemm& sparse);

// `device` must be current, and `plan` one of the problem's candidates on it.
void launch(const Gemm& gemm, const Plan& plan, int device, cudaStream_t stream);
void launch(const SparseGemm& sparse, const Plan& plan, int device, cudaStream_t stream);

}  // namespace qgemm
