// The kernels that write the ptr-array kernel's table.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "cutlass/ptr_array/launch.h"
#include "cutlass/ptr_array/table.h"

namespace qgemm::ptr_array {

// The groups travel as kernel arguments, so a CUDA graph keeps them.
void fill(const Table& table, const std::vector<Group>& groups, cudaStream_t stream);

// Groups that are not `taken` get no rows. The same launch multiplies those whose strides TMA
// cannot follow. With `clears_rest` the table has one more group, of K = 0, for the rows past the
// last end.
void fill(const Table& table, const GroupedGemm& grouped, Taken taken, cudaStream_t stream);

QGEMM_PORTABLE Group group_of(const Gemm& gemm) {
  const EpilogueParams& inputs = gemm.epilogue;
  return {gemm.a.data,
          gemm.b.data,
          gemm.out.data,
          gemm.a.pitch,
          gemm.b.pitch,
          gemm.out.pitch,
          {inputs.token_scale.data, inputs.token_scale.stride},
          {inputs.channel_scale.data, inputs.channel_scale.stride},
          {inputs.bias.data, inputs.bias.stride},
          gemm.m,
          gemm.n,
          gemm.k,
          gemm.output,
          inputs.bias_type};
}

}  // namespace qgemm::ptr_array
