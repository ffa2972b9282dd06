// qgemm.fused_mlp with FP8 or INT8 codes: four launches, one workspace and one call from Python.
#include <algorithm>
#include <cmath>

#include "torch/fused.h"
#include "torch/linear.h"

namespace qgemm::ops {
namespace {

FusedQuantization before(Gemm& gemm, uint8_t* memory, Rows<const void> x) {
  const Scaling scaling = gemm.channel_blocks.data ? Scaling::kBlock : Scaling::kRow;
  return {place_tokens(gemm, memory, x, gemm.output), scaling};
}

struct Arguments {
  View x, w13, w13_scales, w2, w2_scales, norm_weight, residual;
};

MaybeTensor try_mlp(const Arguments& given, const std::string& activation, double eps) {
  const auto& [x, w13, w13_scales, w2, w2_scales, norm_weight, residual] = given;
  if (!runs_here({&residual}, {&x, &w13, &w13_scales, &w2, &w2_scales, &norm_weight})) return {};
  const auto tokens = x.matrix();
  const auto gate = activation_named(activation, /*gated=*/true);
  if (x.rank < 2 || !tokens || !tokens->has_dense_rows() || !x.float_type() || !gate) return {};
  auto up = accept_weight(tokens->rows, w13, w13_scales, *x.float_type());
  auto down = accept_weight(tokens->rows, w2, w2_scales, *x.float_type());
  Norm norm;
  if (!up || !down || up->k != tokens->columns || up->n != 2 * int64_t(down->k) ||
      !suits_tma(*w13.matrix()) || !suits_tma(*w2.matrix()) ||
      !(norm_weight.absent() ? residual.absent() && eps >= 0 && std::isfinite(eps)
                             : accept_norm(x, norm_weight, eps, residual, norm))) {
    return {};
  }

  const OnDevice device(x.device);
  const MaybeTensor out = allocate_rows(x, down->n, x.dtype());
  if (!out || int64_t(up->m) * up->n > kMostElements) return {};
  const int64_t both_bytes = round_up<int64_t>(int64_t(up->m) * up->n * bytes_of(up->output), 256);
  const MaybeTensor workspace =
      allocate_bytes(both_bytes + std::max(token_bytes(*up), token_bytes(*down)), x.device);
  if (!workspace) return {};
  auto* const both = static_cast<uint8_t*>(workspace->data_ptr());
  up->out.data = both;
  down->out.data = out->data_ptr();
  // The second GEMM's tokens are written once the first has read its own.
  FusedQuantization first = before(*up, both + both_bytes, {x.data, tokens->row_stride});
  FusedQuantization second = before(*down, both + both_bytes, {both, up->n});
  first.norm = norm;
  second.gate = {*gate};
  if ((norm.weight && !can_launch(first)) || !can_launch(second)) return {};

  const cudaStream_t stream = device.stream();
  norm.weight ? launch_fused(first, stream) : quantize_tiles(first.job, stream);
  residual.mark_written();
  launch(*up, stream);
  launch_fused(second, stream);
  launch(*down, stream);
  return out;
}

Tensor fused_mlp(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales,
                 StringHandle activation_name, MaybeTensor norm_weight, double eps,
                 MaybeTensor residual) {
  const Name activation = take_string(activation_name);
  if (MaybeTensor out =
          try_mlp({x, w13, w13_scales, w2, w2_scales, norm_weight, residual}, *activation, eps)) {
    return *out;
  }
  decline("qgemm::_declined__fused_mlp", x, w13, w13_scales, w2, w2_scales, address_of(activation),
          norm_weight, eps, residual);
  return declined_result();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("_fused_mlp", TORCH_BOX(&fused_mlp));
}

}  // namespace qgemm::ops
