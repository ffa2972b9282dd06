#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "gemm/gemm.h"
#include "plan/plan.h"

namespace qgemm::collective {

// GEMMs of one shape, whose tokens and results follow each other.
struct Batch {
  int count = 1;
  int64_t weights_stride = 0;
};

// Whether a tree of the plain or the extended kernels can compute the epilogue.
inline bool has_tree(const Gemm& gemm, bool extended) {
  const EpilogueParams& epilogue = gemm.epilogue;
  const Extras& extras = gemm.extras;
  if (!extended) return epilogue.is_plain(gemm.output);
  const auto fits = [&](const void* addend, Float type) {
    return !addend || bytes_of(type) == std::max(bytes_of(gemm.output), 2);
  };
  return epilogue.is_plain(epilogue.bias_type) && extras.row_bias.stride <= 1 &&
         fits(epilogue.bias.data, epilogue.bias_type) &&
         fits(extras.row_bias.data, extras.row_bias_type) &&
         fits(extras.residual.data, extras.residual_type) &&
         (!extras.residual.data || (gemm.aligned_residual() && extras.residual.pitch >= gemm.n)) &&
         !(gemm.output == Float::kInt32 && epilogue.column_sum.data);
}

// Needs an aligned output, and a tree. An extended kernel writes any type as wide as kOutput, and
// takes a batch: `gemm` then has all the tokens, and the first weights.
template <Operands kOperands, Float kOutput, bool kExtended>
void launch(const Gemm& gemm, Batch batch, const Plan& plan, cudaStream_t stream);

}  // namespace qgemm::collective
