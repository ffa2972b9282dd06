#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"
#include "plan/plan.h"

namespace qgemm::grouped {

// What the planner needs to know of `grouped`.
Problem problem_of(const GroupedGemm& grouped);

// `device` must be current, and `plan` one of the problem's candidates on it.
void launch(const GroupedGemm& grouped, const Plan& plan, int device, cudaStream_t stream);

}  // namespace qgemm::grouped
