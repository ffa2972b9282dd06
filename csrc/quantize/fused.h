// The quantizers that start with a norm or a gate. Python's Norm, SumOrder and Glu state their
// arithmetic.
#pragma once

#include "epilogue/activations.h"
#include "quantize/quantize.h"

namespace qgemm {

// A row stays in registers: a norm's in one CTA, and a gate's in one cluster.
constexpr int kLongestNorm = 1 << 14, kLongestGate = 1 << 18;

enum class Scaling {
  kNone,    // `codes` get the values, in the type of x
  kStatic,  // by the one scale that is given
  kRow,
  kBlock,  // `tile_columns` is 64 or 128
};

struct SumOrder {
  int width = 0, threads = 0;  // a width of 1, 4 or 8
  bool paired = false;
};

struct Norm {
  const void* weight = nullptr;
  float eps = 0;
  void* residual = nullptr;
  int64_t residual_pitch = 0;
  // Only vLLM's ops set the next four. They give an order, and multiply INT8 by 1 / scale.
  bool rounds_sum = true, rounds_normal = false, rounds_result = false;
  SumOrder order = {};
  const void* addend = nullptr;  // of x's type and pitch
};

struct Glu {
  Activation activation = Activation::kNone;
  bool rounds = false;
};

// It has a norm's weight or a gate's activation. Codes are E4M3 or INT8, over their whole range.
struct FusedQuantization {
  Quantization job;  // under a gate, a row of x has 2k values
  Scaling scaling;
  Norm norm;
  Glu gate;
};

// Whether x is 16-bit, and its rows are short enough and made of whole, aligned packets.
bool can_launch(const FusedQuantization& fused);

void launch_fused(const FusedQuantization& fused, cudaStream_t stream);

}  // namespace qgemm
