// A product of 16-bit tokens and MX weights, as raw pointers: out = tokens @ weights.T + bias.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"
#include "moe/passes.h"
#include "mx/scale_bytes.h"
#include "plan/cache.h"
#include "plan/mx.h"

namespace qgemm::mx {

// A stack of matrices, with a scale byte for each 32 values of a row. Strides count bytes.
struct Coded {
  Element element;
  Rows<const uint8_t> codes, scales;  // rows of codes start on 16 bytes
  int64_t codes_stride, scales_stride;
};

struct Product {
  int m, n, k;
  // bfloat16 rows that start on 16 bytes. If `staged`, they are as `stage` writes them.
  Rows<const void> tokens;
  bool staged;
  bool halved;  // each token is a float16, staged as two rows
  Coded weights;

  // If there are `ends`, group e has the tokens before ends[e], and its own weights and bias.
  int groups = 1;
  const int* ends = nullptr;

  Vector<void> bias;
  int64_t bias_stride;
  Float bias_type;

  Rows<void> out;
  Float output;
  bool accumulate;
  // The weights have n gate rows and then n up rows, and `out` is staged for E2M1 weights.
  bool gated;
  Activation gate;

  QGEMM_PORTABLE int rows() const { return m << halved; }
  Problem problem() const {
    return {weights.element, rows(), n << gated, k, staged, groups, rows()};
  }
  ScaleBytes scale_bytes() const {
    const auto& [first, pitch] = weights.scales;
    const int64_t last_row = (groups - 1) * weights.scales_stride + ((n << gated) - 1) * pitch;
    return {first, first + last_row + divide_up(k, kBlock)};
  }
};

using Plans = PlanCache<Problem, Plan, Pin>;

void multiply(const Product& product, const Problem& problem, cudaStream_t stream);

}  // namespace qgemm::mx
