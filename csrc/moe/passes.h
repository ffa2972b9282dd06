// The three passes over memory that stand around an MoE layer's two GEMMs.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "gemm/gemm.h"
#include "moe/gate.h"
#include "quantize/quantize.h"

namespace qgemm::moe {

constexpr int kMostTopk = 128;
constexpr int kLongestRow = 32768;  // that one CTA holds in its registers
// Up to here, a warp finds a choice's row by reading them all, which saves a launch.
constexpr int kFewChoices = 1024;

// A choice is one token's pick of one expert, and gets a row among that expert's.
struct Routing {
  int tokens, topk, experts;
  Indices ids;  // [tokens * topk]
  Indices map;  // from an id to an expert; or absent
  int map_size;
  const float* weights;  // [tokens * topk]
  int* ends;             // [experts], of each one's rows
  int* rows;             // [tokens * topk], or -1 for a choice of no expert
  bool weighted_inputs;  // whether `weights` multiply the experts' inputs, and not their results

  // Those of other ranks too.
  int all_experts() const { return std::max(experts, map.data ? map_size : 0); }
};

// The type of what passes between a layer's kernels. An expert's values may exceed float16's range
// although the weighted sum of its results does not.
constexpr Float intermediate_of(Float tokens) {
  return tokens == Float::kFP16 ? Float::kFP32 : tokens;
}

// In all of these, tokens and `out` are 16-bit, and other values are their intermediate. Rows start
// on 16 bytes and are a multiple of 8 long. A row has one scale, or one for each 128 values.
// With `weight_only`, its codes are its values in the tokens' type. They have a scale only if they
// were float32: a power of two, which is 1 unless they are too large for float16.

// Writes `ends` and `rows`, and quantizes each token once into the rows of all its choices. Given
// `sources`, those rows get only its scales and, there, its index: the codes go to its own row,
// or with `weight_only` nowhere.
void scatter(const Routing& routing, const Quantization& job, bool weight_only, int* sources,
             cudaStream_t stream);

// Quantizes gate(first half) * (second half) of each row of `x`, which has 2 * k columns.
// It has k if the experts have no gate, and with no activation, which quantizes them as they are.
void activate_rows(const Routing& routing, const Gate& gate, const Quantization& job,
                   bool weight_only, cudaStream_t stream);

// Sums each token's rows of `y` by their weights, in float32 and in the order of its choices.
void combine(const Routing& routing, Rows<const void> y, Rows<void> out, int columns, Float type,
             cudaStream_t stream);

}  // namespace qgemm::moe
