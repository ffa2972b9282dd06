// Every activation, for dense epilogues and MoE gates alike. To add one, give it a struct and a
// place in `Activations`. Each formula keeps a NaN.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <string_view>

#include "plan/portable.h"

namespace qgemm {

// x * sigmoid(gate)
QGEMM_PORTABLE float times_sigmoid(float x, float gate) {
#ifdef __CUDA_ARCH__
  // Beside the 1, neither has use for denormals, which would double the instructions.
  constexpr float kLog2E = 1.44269504f;
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * gate));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + power));
  return x * sigmoid;
#else
  return x / (1.0f + std::exp(-gate));
#endif
}

// An activation with an `apply(x)`, which gates as apply(gate) * up.
template <class Self>
struct Pointwise {
  static constexpr bool kPointwise = true;
  static constexpr bool kUnrolled = false;  // whether it is short enough to copy for each register
  static QGEMM_PORTABLE float gate(float gate, float up) { return Self::apply(gate) * up; }
};

struct Relu : Pointwise<Relu> {
  static constexpr auto kName = "relu";
  static constexpr bool kUnrolled = true;
  static QGEMM_PORTABLE float apply(float x) { return x < 0.0f ? 0.0f : x; }
};

struct Relu2 : Pointwise<Relu2> {
  static constexpr auto kName = "relu2";
  static QGEMM_PORTABLE float apply(float x) { return x < 0.0f ? 0.0f : x * x; }
};

struct Gelu : Pointwise<Gelu> {
  static constexpr auto kName = "gelu";
  static QGEMM_PORTABLE float apply(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
};

struct GeluTanh : Pointwise<GeluTanh> {
  static constexpr auto kName = "gelu_tanh";
  static QGEMM_PORTABLE float apply(float x) {  // (1 + tanh(u)) / 2 is sigmoid(2u)
    constexpr float kTwiceRootTwoOverPi = 1.59576912f, kCubic = 0.044715f;
    return times_sigmoid(x, x * fmaf(kTwiceRootTwoOverPi * kCubic, x * x, kTwiceRootTwoOverPi));
  }
};

struct Silu : Pointwise<Silu> {
  static constexpr auto kName = "silu";
  static QGEMM_PORTABLE float apply(float x) { return times_sigmoid(x, x); }
};

struct SwigluOai {
  static constexpr auto kName = "swiglu_oai";
  static constexpr bool kPointwise = false;
  static QGEMM_PORTABLE float gate(float gate, float up) {
    constexpr float kLimit = 7.0f, kSlope = 1.702f;
    gate = gate > kLimit ? kLimit : gate;
    up = fabsf(up) > kLimit ? copysignf(kLimit, up) : up;
    return times_sigmoid(gate, kSlope * gate) * (up + 1.0f);
  }
};

// kNone, or a place in `Activations`, counted from 1.
enum class Activation { kNone };

template <class... Each>
struct ActivationTable {
  // Calls `use(formula, kind)` for each.
  template <class Use>
  static QGEMM_PORTABLE constexpr void for_each(Use use) {
    int place = 0;
    (use(Each{}, Activation(++place)), ...);
  }
};

using Activations = ActivationTable<Relu, Relu2, Gelu, GeluTanh, Silu, SwigluOai>;

// Calls `use(formula)`, unless `kind` is kNone.
template <class Use>
QGEMM_PORTABLE void with_activation(Activation kind, Use use) {
  Activations::for_each([&](auto formula, Activation each) {
    if (kind == each) use(formula);
  });
}

// Every activation can gate. Only the pointwise ones can end a dense GEMM.
inline std::optional<Activation> activation_named(std::string_view name, bool gated) {
  std::optional<Activation> found;
  Activations::for_each([&](auto formula, Activation kind) {
    if (name == formula.kName && (gated || formula.kPointwise)) found = kind;
  });
  return found;
}

inline std::string name_of(Activation kind) {
  std::string name;
  with_activation(kind, [&](auto formula) { name = formula.kName; });
  return name;
}

}  // namespace qgemm
