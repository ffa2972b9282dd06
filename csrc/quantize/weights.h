// What a GEMM needs of its 8-bit weights that a layer does not store, since a copy could go stale.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"

namespace qgemm {

struct WeightPreparation {
  int n, k;
  Rows<const void> codes;  // rows start anywhere
  Rows<void> padded;       // if given, their copy, in rows that start on 16 bytes
  int32_t* sums;           // if given, each row's, as INT8
};

void prepare_weights(const WeightPreparation& job, cudaStream_t stream);

}  // namespace qgemm
