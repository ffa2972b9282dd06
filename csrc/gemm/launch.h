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

// While a thread sets this, its GEMMs take a collective of CUTLASS's wherever one serves them.
inline thread_local bool prefers_collectives = false;

// What the planner needs to know of a GEMM.
Problem problem_of(const Gemm& gemm);
Problem problem_of(const SparseGemm& sparse);
Problem problem_of(const GroupedGemm& grouped);

// It stays valid until this thread's next call.
const Plan& plan_for(const Problem& problem);

// `plan` must be one of the problem's candidates. Groups whose RowStrides do not match are left to
// the ptr-array kernel.
void launch(const Gemm& gemm, const Plan& plan, cudaStream_t stream);
void launch(const SparseGemm& sparse, const Plan& plan, cudaStream_t stream);
void launch(const GroupedGemm& grouped, const Plan& plan, cudaStream_t stream);

template <class AnyGemm>
void launch(const AnyGemm& gemm, cudaStream_t stream) {
  launch(gemm, plan_for(problem_of(gemm)), stream);
}

}  // namespace qgemm
