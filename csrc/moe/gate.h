// What makes an expert's hidden units of its first projection. Python's `ExpertGate` describes it.
#pragma once

#include <type_traits>

#include "epilogue/activations.h"

namespace qgemm::moe {

enum class Clamp { kInput, kOutput, kSoft };  // in the order of Python's CLAMPS

struct Gate {
  Activation activation;
  bool gated = true;
  float gate_limit = INFINITY, up_limit = INFINITY;
  Clamp clamp = Clamp::kInput;

  // Whether the activation's own `gate` is all that there is to it.
  QGEMM_PORTABLE bool is_plain() const {
    return gated && gate_limit == INFINITY && up_limit == INFINITY;
  }

  // Without a gate, `gate` is the one projection, and `up` is ignored. A NaN stays one.
  template <class Formula>
  QGEMM_PORTABLE float apply(float gate, float up) const {
    if (!gated) return Formula::gate(gate, 1.0f);
    if constexpr (std::is_same_v<Formula, Silu>) {
      if (clamp == Clamp::kSoft) {
        return times_sigmoid(soft_cap(gate, gate_limit), gate) * soft_cap(up, up_limit);
      }
    }
    up = fabsf(up) > up_limit ? copysignf(up_limit, up) : up;
    if (clamp == Clamp::kOutput) return at_most(Formula::gate(gate, 1.0f), gate_limit) * up;
    return Formula::gate(at_most(gate, gate_limit), up);
  }

  QGEMM_PORTABLE float operator()(float gate, float up) const {
    with_activation(activation, [&](auto formula) { gate = apply<decltype(formula)>(gate, up); });
    return gate;
  }

 private:
  static QGEMM_PORTABLE float at_most(float x, float limit) { return x > limit ? limit : x; }
  static QGEMM_PORTABLE float soft_cap(float x, float limit) {
#ifdef __CUDA_ARCH__
    const float ratio = __fdividef(x, limit);
#else
    const float ratio = x / limit;
#endif
    return limit == INFINITY ? x : limit * tanhf(ratio);
  }
};

}  // namespace qgemm::moe
