// The scaled GEMM's ops. They only accept or decline: every error message is Python's.
#include <stdexcept>

#include "plan/tile.h"
#include "torch/dispatch.h"
#include "torch/gemm.h"

namespace qgemm::ops {
namespace {

struct Arguments {
  View out, a, b, a_scales, b_scales, bias, azp_adj, azp;
};

bool accept_scales(const View& a_scales, const View& b_scales, Gemm& gemm) {
  if (accept_scale_vectors(a_scales, b_scales, gemm)) return true;
  if (!a_scales.is_float32() || !b_scales.is_float32()) return false;
  const int steps = divide_up(gemm.k, kStep);
  if (gemm.operands == Operands::kInt8 || !a_scales.has_shape(gemm.m, steps) ||
      !b_scales.has_shape(steps, divide_up(gemm.n, kScaleBlock))) {
    return false;
  }
  gemm.token_blocks = block_scales_of(*a_scales.matrix());
  gemm.channel_blocks = block_scales_of(b_scales.matrix()->transposed());
  return true;
}

// The GEMM, if the kernels can follow its arguments as they are.
std::optional<Gemm> accept(const Arguments& given) {
  if (given.out.rank != 2 || given.a.rank != 2 || given.b.rank != 2) return {};
  const auto out = given.out.matrix(), a = given.a.matrix(), b_columns = given.b.matrix();
  const auto operands = operands_of(given.a.code(), given.b.code());
  const auto output = given.out.float_type();
  if (!out || !a || !b_columns || !operands || !output) return {};
  const Matrix b = b_columns->transposed();
  if (b.columns != a->columns) return {};
  std::optional<Gemm> gemm = gemm_of(*a, b, *operands, *out, *output);
  if (gemm && accept_scales(given.a_scales, given.b_scales, *gemm) &&
      accept_bias(given.bias, *gemm) && accept_zero_points(given.azp_adj, given.azp, *gemm)) {
    return gemm;
  }
  return {};
}

bool try_here(const Arguments& given) {
  const auto& [out, a, b, a_scales, b_scales, bias, azp_adj, azp] = given;
  if (!runs_here({&out}, {&a, &b, &a_scales, &b_scales, &bias, &azp_adj, &azp})) return false;
  const std::optional<Gemm> gemm = accept(given);
  if (gemm) run_gemm(*gemm, OnDevice(out.device));
  return gemm.has_value();
}

void cutlass_scaled_mm(Tensor out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales,
                       MaybeTensor bias) {
  if (try_here({out, a, b, a_scales, b_scales, bias, MaybeTensor{}, MaybeTensor{}})) return;
  decline("qgemm::_declined_cutlass_scaled_mm", out, a, b, a_scales, b_scales, bias);
}

void cutlass_scaled_mm_azp(Tensor out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales,
                           Tensor azp_adj, MaybeTensor azp, MaybeTensor bias) {
  if (try_here({out, a, b, a_scales, b_scales, bias, azp_adj, azp})) return;
  decline("qgemm::_declined_cutlass_scaled_mm_azp", out, a, b, a_scales, b_scales, azp_adj, azp,
          bias);
}

// For Python's Hopper backend, which has checked the call.
void scaled_mm(Tensor out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, MaybeTensor bias,
               MaybeTensor azp_adj, MaybeTensor azp, int64_t activation, bool fast_accum) {
  const Arguments given{out, a, b, a_scales, b_scales, bias, azp_adj, azp};
  std::optional<Gemm> gemm = accept(given);
  if (!gemm) throw std::logic_error("qgemm_hopper::scaled_mm takes only canonical arguments");
  gemm->activation = Activation(activation);
  gemm->fast_accum = fast_accum;
  run_gemm(*gemm, OnDevice(given.out.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("cutlass_scaled_mm", TORCH_BOX(&cutlass_scaled_mm));
  library.impl("cutlass_scaled_mm_azp", TORCH_BOX(&cutlass_scaled_mm_azp));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias, "
      "Tensor? azp_adj, Tensor? azp, int activation, bool fast_accum) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("scaled_mm", TORCH_BOX(&scaled_mm));
}

}  // namespace qgemm::ops
