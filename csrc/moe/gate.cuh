// A hidden unit, from its gate and up values.
#pragma once

#include "epilogue/arithmetic.h"
#include "moe/passes.h"
#include "quantize/packet.cuh"

namespace qgemm::moe {

template <Gate kGate>
__device__ __forceinline__ float gate_value(float gate, float up) {
  using quantize::larger, quantize::smaller;
  constexpr float kOaiLimit = 7.0f, kOaiSlope = 1.702f;
  if constexpr (kGate == Gate::kApplied) return gate;
  if constexpr (kGate == Gate::kSilu) return activate<Activation::kSilu>(gate) * up;
  if constexpr (kGate == Gate::kGelu) return activate<Activation::kGelu>(gate) * up;
  if constexpr (kGate == Gate::kGeluTanh) return activate<Activation::kGeluTanh>(gate) * up;
  gate = smaller(gate, kOaiLimit);
  return gated(gate, kOaiSlope * gate) * (larger(smaller(up, kOaiLimit), -kOaiLimit) + 1.0f);
}

__device__ __forceinline__ float gate_value(Gate kind, float gate, float up) {
  return kind == Gate::kSilu       ? gate_value<Gate::kSilu>(gate, up)
         : kind == Gate::kGelu     ? gate_value<Gate::kGelu>(gate, up)
         : kind == Gate::kGeluTanh ? gate_value<Gate::kGeluTanh>(gate, up)
                                   : gate_value<Gate::kSwigluOai>(gate, up);
}

}  // namespace qgemm::moe
