#pragma once

#include <cuda_runtime_api.h>

#include "kernels/gemm.h"
#include "plan/plan.h"

namespace qgemm::grouped {

// What the planner needs to know of `product`.
Problem problem_of(const GroupedGemm& product);

// `device` must be current, and `plan` one of the problem's candidates on it.
void launch(const GroupedGemm& product, const Plan& plan, int device, cudaStream_t stream);

}  // namespace qgemm::grouped
