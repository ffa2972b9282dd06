// A weight's gradient and the quantizer of its operands, for Python's Hopper backend, which has
// checked each call and its layouts.
#include "wgrad/wgrad.h"

#include "torch/gemm.h"
#include "torch/routing.h"
#include "wgrad/dual.h"

namespace qgemm::ops {
namespace {

TokenGroups groups_of(const View& ends, int tokens) {
  return {indices_of(ends), ends.absent() ? 1 : int(ends.size(0)), tokens};
}

Grid<float> grid_of(const View& scales) {
  return {static_cast<float*>(scales.data), scales.stride(0), scales.stride(1)};
}

// `out` is [G, M, N] with dense rows. Each operand's scales are [blocks, rows], and contiguous.
void wgrad(Tensor out_tensor, Tensor a_tensor, Tensor b_tensor, Tensor a_scales, Tensor b_scales,
           MaybeTensor ends, int64_t tokens, bool accumulates) {
  const View out(out_tensor), a(a_tensor), b(b_tensor);
  Gemm gemm{int(out.size(1)), int(out.size(2)), int(std::min(a.size(1), b.size(1)))};
  gemm.a = {a.data, pitch_of(a.matrix().value())};
  gemm.b = {b.data, pitch_of(b.matrix().value())};
  gemm.out = {out.data, out.stride(1)};
  gemm.output = out.float_type().value();
  gemm.token_blocks = {static_cast<const float*>(View(a_scales).data), 1, gemm.m};
  gemm.channel_blocks = {static_cast<const float*>(View(b_scales).data), 1, gemm.n};
  const int64_t stride = out.size(0) > 1 ? out.stride(0) : gemm.m * gemm.out.pitch;
  launch(Wgrad{gemm, groups_of(ends, tokens), stride, accumulates}, OnDevice(out.device).stream());
}

// Both kinds of codes are contiguous matrices, and their scales are [lines, blocks].
void quantize_both(Tensor codes_tensor, Tensor scales, Tensor columns_tensor, Tensor column_scales,
                   Tensor x_tensor, MaybeTensor ends, MaybeTensor picks, double highest,
                   double least_amax, double least_scale, bool power_of_two) {
  const View codes(codes_tensor), columns(columns_tensor), x(x_tensor);
  DualQuantization job{{int(codes.size(0)), int(codes.size(1)), x.data, x.stride(0),
                        x.float_type().value(), codes.data, codes.size(1), Code::kE4M3}};
  job.rows.scales = grid_of(scales);
  job.rows.rule = {float(-highest), float(highest), float(least_amax), float(least_scale),
                   power_of_two};
  job.groups = groups_of(ends, job.rows.m);
  job.picks = static_cast<const int64_t*>(View(picks).data);
  job.columns = {static_cast<uint8_t*>(columns.data), columns.size(1)};
  job.length = columns.size(1);
  job.column_scales = grid_of(column_scales);
  quantize_dual(job, OnDevice(x.device).stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "wgrad(Tensor(a!) out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? ends, "
      "int tokens, bool accumulates) -> ()");
  library.def(
      "quantize_both(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) columns, "
      "Tensor(d!) column_scales, Tensor x, Tensor? ends, Tensor? picks, float highest, "
      "float least_amax, float least_scale, bool power_of_two) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("wgrad", TORCH_BOX(&wgrad));
  library.impl("quantize_both", TORCH_BOX(&quantize_both));
}

}  // namespace qgemm::ops
