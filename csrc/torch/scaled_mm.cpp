// The scaled GEMM's ops. They only accept or decline: every error message is Python's.
#include "torch/gemm.h"

namespace qgemm::ops {
namespace {

struct Arguments {
  View out, a, b, a_scales, b_scales, bias, azp_adj, azp;
};

// The GEMM, if the kernels can follow its arguments as they are. `b` and its block scales have K
// as their last axis, or as their first if `transposed`.
std::optional<Gemm> accept(const Arguments& given, std::optional<Float> output, bool transposed) {
  const auto weight_rows = [&](const View& view) {
    const auto matrix = view.rank == 2 ? view.matrix() : std::nullopt;
    return matrix && transposed ? matrix->transposed() : matrix;
  };
  if (given.out.rank != 2 || given.a.rank != 2) return {};
  const auto out = given.out.matrix(), a = given.a.matrix(), b = weight_rows(given.b);
  const auto operands = operands_of(given.a.code(), given.b.code());
  if (!out || !a || !b || !operands || !output || b->columns != a->columns) return {};
  std::optional<Gemm> gemm = gemm_of(*a, *b, *operands, *out, *output);
  if (!gemm || !accept_bias(given.bias, *gemm) ||
      !accept_zero_points(given.azp_adj, given.azp, *gemm)) {
    return {};
  }
  if (accept_scale_vectors(given.a_scales, given.b_scales, *gemm)) return gemm;
  if (!given.a_scales.is_float32() || !given.b_scales.is_float32() ||
      !given.a_scales.has_shape(gemm->m, divide_up(gemm->k, kStep)) ||
      !accept_channel_blocks(weight_rows(given.b_scales), *gemm)) {
    return {};
  }
  gemm->token_blocks = block_scales_of(*given.a_scales.matrix());
  return gemm;
}

bool try_gemm(const Arguments& given) {
  const auto& [out, a, b, a_scales, b_scales, bias, azp_adj, azp] = given;
  return try_here({&out}, {&a, &b, &a_scales, &b_scales, &bias, &azp_adj, &azp}, [&] {
    return try_launch(accept(given, given.out.float_type(), /*transposed=*/true), given.out.device);
  });
}

void cutlass_scaled_mm(Tensor out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales,
                       MaybeTensor bias) {
  if (try_gemm({out, a, b, a_scales, b_scales, bias, MaybeTensor{}, MaybeTensor{}})) return;
  decline("qgemm::_declined_cutlass_scaled_mm", out, a, b, a_scales, b_scales, bias);
}

void cutlass_scaled_mm_azp(Tensor out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales,
                           Tensor azp_adj, MaybeTensor azp, MaybeTensor bias) {
  if (try_gemm({out, a, b, a_scales, b_scales, bias, azp_adj, azp})) return;
  decline("qgemm::_declined_cutlass_scaled_mm_azp", out, a, b, a_scales, b_scales, azp_adj, azp,
          bias);
}

std::optional<Gemm> accept_checked(const Arguments& given, std::optional<Float> output,
                                   const MaybeString& name, bool fast_accum) {
  const Activation activation = take_activation(name, /*gated=*/false);
  std::optional<Gemm> gemm = accept(given, output, /*transposed=*/false);
  if (gemm) gemm->epilogue.activation = activation, gemm->fast_accum = fast_accum;
  return gemm;
}

// For Python's Hopper backend, which has checked all but the layouts. Returns whether it ran.
bool scaled_mm(Tensor out, Tensor a, Tensor b, MaybeTensor a_scales, MaybeTensor b_scales,
               MaybeTensor bias, MaybeTensor azp_adj, MaybeTensor azp, MaybeString name,
               bool fast_accum) {
  const Arguments given{out, a, b, a_scales, b_scales, bias, azp_adj, azp};
  return try_launch(accept_checked(given, given.out.float_type(), name, fast_accum),
                    given.out.device);
}

// The same with Extras, and any result. An op of its own spares the other's calls three arguments.
bool extended_mm(Tensor out, Tensor a, Tensor b, MaybeTensor a_scales, MaybeTensor b_scales,
                 MaybeTensor bias, MaybeTensor azp_adj, MaybeTensor azp, MaybeString name,
                 bool fast_accum, MaybeTensor row_bias, MaybeTensor residual,
                 MaybeTensor out_scale) {
  const Arguments given{out, a, b, a_scales, b_scales, bias, azp_adj, azp};
  std::optional<Gemm> gemm = accept_checked(given, given.out.result_type(), name, fast_accum);
  if (gemm) gemm->extras = extras_of(row_bias, residual, out_scale);
  return try_launch(gemm, given.out.device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("cutlass_scaled_mm", TORCH_BOX(&cutlass_scaled_mm));
  library.impl("cutlass_scaled_mm_azp", TORCH_BOX(&cutlass_scaled_mm_azp));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, "
      "Tensor? bias, Tensor? azp_adj, Tensor? azp, str? activation, bool fast_accum) -> bool");
  library.def(
      "extended_mm(Tensor! out, Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, "
      "Tensor? bias, Tensor? azp_adj, Tensor? azp, str? activation, bool fast_accum, "
      "Tensor? row_bias, Tensor? residual, Tensor? out_scale) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("scaled_mm", TORCH_BOX(&scaled_mm));
  library.impl("extended_mm", TORCH_BOX(&extended_mm));
}

}  // namespace qgemm::ops
