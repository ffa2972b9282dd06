// A pass that lets the mixed-input mainloop read MX weights as they are stored. It permutes the
// tokens in place of the codes, and lays the scales out as formats/decoders.h has them.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/gemm.h"

namespace qgemm {

// A byte for each 32 values of a row, in a matrix or in a stack of them.
struct MxScales {
  const uint8_t* data = nullptr;
  int64_t pitch = 0, group_stride = 0;
};

struct Staging {
  // Rows that start on 16 bytes, with a pitch in bytes: of 16-bit values, or of MX codes, which
  // become bfloat16.
  Rows<const void> tokens;
  MxScales token_scales;
  Element token_element;
  MxScales weight_scales;
  int groups = 1;
  const int* ends = nullptr;  // if given, groups without tokens are left out
};

constexpr int staged_pitch(int k) { return round_up(k, 32); }

// Of the scales of `groups` matrices [n, k].
int64_t staged_scale_bytes(int groups, int n, int k);

// Writes the tokens to `gemm.a`, which may be where they are, and the scales to `scale_space`. Then
// `gemm` is a GEMM of those. Both start on 16 bytes, and `gemm.a` has a pitch of `staged_pitch`.
void stage(const Staging& staging, Gemm& gemm, void* scale_space, cudaStream_t stream);

}  // namespace qgemm
