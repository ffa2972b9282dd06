// From a GEMM's pointers to the kernel that a plan names, in the current context.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "gemm/gemm.h"
#include "plan/cache.h"
#include "plan/plan.h"

namespace qgemm {

// While this is set, no launch makes a token's bits depend on the others in its batch.
inline std::atomic<bool> batch_invariant{false};

// What the planner needs to know of a GEMM.
Problem problem_of(const Gemm& gemm);
Problem problem_of(const SparseGemm& sparse);
Problem problem_of(const GroupedGemm& grouped);

// It stays valid until this thread's next call.
const Plan& plan_for(const Problem& problem);

// `plan` must be one of the problem's candidates.
void launch(const Gemm& gemm, const Plan& plan, cudaStream_t stream);
void launch(const SparseGemm& sparse, const Plan& plan, cudaStream_t stream);
void launch(const GroupedGemm& grouped, const Plan& plan, cudaStream_t stream);

// The part of a grouped launch that serves the groups whose RowStrides do not match.
void launch_strided_groups(const GroupedGemm& grouped, cudaStream_t stream);

template <class AnyGemm>
void launch(const AnyGemm& gemm, cudaStream_t stream) {
  launch(gemm, plan_for(problem_of(gemm)), stream);
}

}  // namespace qgemm
