// The ops of the quantizers that start with a norm or a gate. They only accept or decline.
#include "torch/fused.h"

#include <cmath>
#include <stdexcept>

#include "gemm/launch.h"
#include "torch/linear.h"

namespace qgemm::ops {

bool accept_norm(const View& x, const View& weight, double eps, const View& residual, Norm& norm) {
  if (x.rank < 1 || !weight.has_shape(x.size(x.rank - 1)) || weight.stride(0) != 1 ||
      weight.dtype() != x.dtype() || !(eps >= 0 && std::isfinite(eps))) {
    return false;
  }
  norm.weight = weight.data, norm.eps = eps;
  if (residual.absent()) return true;
  const auto rows = residual.matrix();
  if (!rows || !rows->has_dense_rows() || !rows->has_distinct_elements()) return false;
  norm.residual = rows->data, norm.residual_pitch = rows->row_stride;
  return residual.dtype() == x.dtype() && residual.sizes() == x.sizes();
}

namespace {

// vLLM's least scales.
constexpr ScaleRule kVllmFp8{-448, 448, 0, 1.0f / (448 * 512), false, false};
constexpr ScaleRule kVllmInt8{-128, 127, 0, FLT_EPSILON, false, false};

const MaybeTensor kNone;

// The tensors of a call, any of which may be absent but `out` and `x`.
struct Call {
  View out, scales, x, bound, weight, residual, addend = kNone;
};

struct Options {
  Scaling scaling;
  ScaleRule rule;
  int64_t block = 0;
  double eps = 0;
  Norm norm;  // what it rounds
  Glu gate;
};

// An entry for each row and block. More rows than that are left alone.
bool accept_scales(const View& scales, Scaling scaling, Quantization& job) {
  if (scaling == Scaling::kNone) return true;
  const auto grid = scales.matrix();
  if (!grid || !scales.is_float32()) return false;
  job.scales = {static_cast<float*>(grid->data), grid->row_stride, grid->column_stride};
  if (scaling == Scaling::kStatic) return scales.count == 1;
  return grid->rows >= job.m && grid->columns == divide_up(job.k, job.tile_columns) &&
         grid->has_distinct_elements() && (scaling == Scaling::kRow || scales.rank >= 2);
}

bool accept_addend(const View& x, const View& addend, Norm& norm) {
  if (addend.absent()) return true;
  const auto rows = addend.matrix();
  norm.addend = addend.data;
  return addend.dtype() == x.dtype() && addend.sizes() == x.sizes() && rows &&
         rows->has_dense_rows() && (rows->rows == 1 || rows->row_stride == x.matrix()->row_stride);
}

// Returns whether it launched.
bool try_launch(const Call& call, const Options& options) {
  const auto& [out, scales, x, bound, weight, residual, addend] = call;
  const auto from = x.matrix(), to = out.matrix();
  const bool gated = options.gate.activation != Activation::kNone;
  if (x.rank < 2 || out.rank < 2 || !from || !to || !x.float_type() || !from->has_dense_rows() ||
      !to->has_dense_rows() || !to->has_distinct_elements() || to->rows < from->rows ||
      to->columns << gated != from->columns ||
      (options.scaling == Scaling::kNone ? out.dtype() != x.dtype() : !out.code()) ||
      (options.scaling == Scaling::kBlock && options.block != 64 && options.block != 128) ||
      !(bound.absent() || (bound.is_float32() && bound.count == 1))) {
    return false;
  }
  const int k = to->columns, block = options.scaling == Scaling::kBlock ? options.block : k;
  FusedQuantization fused{{int(from->rows), k, from->data, from->row_stride, *x.float_type(),
                           to->data, to->row_stride, out.code().value_or(Code::kE4M3), 1, block},
                          options.scaling,
                          options.norm,
                          options.gate};
  fused.job.rule = options.rule;
  fused.job.amax_bound = static_cast<const float*>(bound.data);
  if (!accept_scales(scales, options.scaling, fused.job) ||
      !(gated || accept_norm(x, weight, options.eps, residual, fused.norm)) ||
      !accept_addend(x, addend, fused.norm) || !can_launch(fused)) {
    return false;
  }
  launch_fused(fused, OnDevice(x.device).stream());
  return true;
}

// The op that allocates: `format` is Python's name for what the `k` values of each row become.
std::optional<TwoTensors> try_format(const View& x, int64_t k, const Name& format,
                                     const View& scale, const View& weight, const View& residual,
                                     const View& addend, Options options) {
  const bool integer = format == "int8", blocks = format == "fp8_block";
  const bool by_row = integer || format == "fp8";
  if (!(by_row || ((blocks || !format) && scale.absent())) || !x.matrix() ||
      !runs_here({&residual}, {&x, &scale, &weight, &addend})) {
    return {};
  }
  options.scaling = !format           ? Scaling::kNone
                    : !scale.absent() ? Scaling::kStatic
                    : blocks          ? Scaling::kBlock
                                      : Scaling::kRow;
  options.rule = integer ? kInt8Rule : kFp8Rule, options.block = kStep;
  const int32_t codes = integer ? aoti_torch_dtype_int8() : aoti_torch_dtype_float8_e4m3fn();
  const int32_t floats = aoti_torch_dtype_float32();
  const MaybeTensor out = allocate_rows(x, k, format ? codes : x.dtype());
  const MaybeTensor scales =
      options.scaling == Scaling::kRow ? allocate_rows(x, 1, floats)
      : blocks ? allocate_rows(x, divide_up<int64_t>(k, kStep), floats, /*column_major=*/true)
               : allocate({0}, {1}, floats, x.device);
  if (!out || !scales ||
      !try_launch({out, scale.absent() ? View(scales) : scale, x, kNone, weight, residual, addend},
                  options)) {
    return {};
  }
  residual.mark_written();
  return TwoTensors{*out, *scales};
}

TwoTensors rms_norm_quantize(Tensor x, Tensor weight, MaybeString format_name, double eps,
                             MaybeTensor scale, MaybeTensor residual, MaybeTensor addend) {
  const Name format = take_name(format_name);
  const View tokens = x;
  Options options{};
  options.eps = eps;
  if (tokens.rank >= 2) {
    const int64_t k = tokens.size(tokens.rank - 1);
    if (auto parts = try_format(tokens, k, format, scale, weight, residual, addend, options)) {
      return *parts;
    }
  }
  decline("qgemm::_declined__rms_norm_quantize", x, weight, address_of(format), eps, scale,
          residual, addend);
  return declined_results();
}

TwoTensors gate_quantize(Tensor x, MaybeString format_name, StringHandle activation_name,
                         MaybeTensor scale) {
  const Name format = take_name(format_name), activation = take_string(activation_name);
  const View tokens = x;
  if (const auto gate = activation_named(*activation, /*gated=*/true); gate && tokens.rank >= 2) {
    Options options{};
    options.gate = {*gate};
    const int64_t k = tokens.size(tokens.rank - 1) / 2;
    if (auto parts = try_format(tokens, k, format, scale, kNone, kNone, kNone, options)) {
      return *parts;
    }
  }
  decline("qgemm::_declined__gate_quantize", x, address_of(format), address_of(activation), scale);
  return declined_results();
}

// The orders of _ops/vllm/sum_orders.py, for 16-bit rows of whole packets.
SumOrder vllm_order(Scaling scaling, int64_t tokens, bool adds) {
  const bool invariant = batch_invariant.load(std::memory_order_relaxed);
  if (scaling == Scaling::kRow) return {4, 1024};
  if (scaling == Scaling::kBlock) return {4, invariant || tokens <= 256 ? 512 : 256};
  const int threads = invariant || tokens < 256 ? 1024 : 256;
  return adds && invariant ? SumOrder{1, threads} : SumOrder{kPacket, threads, adds};
}

// vLLM's ops, which write into the caller's tensors.
bool try_vllm(const Call& call, Options options) {
  const auto& [out, scales, x, bound, weight, residual, addend] = call;
  options.rule = out.code() == Code::kInt8 ? kVllmInt8 : kVllmFp8;
  if (const auto tokens = x.matrix(); tokens && !weight.absent()) {
    options.norm.order = vllm_order(options.scaling, tokens->rows, !residual.absent());
  }
  const auto run = [&] { return try_launch(call, options); };
  if (options.scaling == Scaling::kStatic) {
    return out.code() == Code::kE4M3 && try_here({&out, &residual}, {&x, &scales, &weight}, run);
  }
  return try_here({&out, &scales, &residual}, {&x, &bound, &weight}, run);
}

constexpr Norm kDynamicNorm{nullptr, 0, nullptr, 0, false, true, true};
constexpr Norm kStaticNorm{nullptr, 0, nullptr, 0, true, false, true};

Glu silu(bool rounds) { return {*activation_named(Silu::kName, /*gated=*/true), rounds}; }

// Scales that are said to be transposed, and whose rows are dense, may be [blocks, tokens].
bool has_token_rows(const View& scales, bool transposed) {
  return !transposed || scales.rank != 2 || scales.stride(1) != 1;
}

void rms_norm_static_fp8_quant(Tensor result, Tensor input, Tensor weight, Tensor scale,
                               double epsilon) {
  if (try_vllm({result, scale, input, kNone, weight, kNone},
               {Scaling::kStatic, {}, 0, epsilon, kStaticNorm}))
    return;
  decline("qgemm::_declined_rms_norm_static_fp8_quant", result, input, weight, scale, epsilon);
}

void fused_add_rms_norm_static_fp8_quant(Tensor result, Tensor input, Tensor residual,
                                         Tensor weight, Tensor scale, double epsilon) {
  if (try_vllm({result, scale, input, kNone, weight, residual},
               {Scaling::kStatic, {}, 0, epsilon, kStaticNorm}))
    return;
  decline("qgemm::_declined_fused_add_rms_norm_static_fp8_quant", result, input, residual, weight,
          scale, epsilon);
}

void rms_norm_dynamic_per_token_quant(Tensor result, Tensor input, Tensor weight, Tensor scale,
                                      double epsilon, MaybeTensor scale_ub, MaybeTensor residual) {
  if (try_vllm({result, scale, input, scale_ub, weight, residual},
               {Scaling::kRow, {}, 0, epsilon, kDynamicNorm}))
    return;
  decline("qgemm::_declined_rms_norm_dynamic_per_token_quant", result, input, weight, scale,
          epsilon, scale_ub, residual);
}

void rms_norm_per_block_quant(Tensor result, Tensor input, Tensor weight, Tensor scale,
                              double epsilon, MaybeTensor scale_ub, MaybeTensor residual,
                              int64_t group_size, bool transposed) {
  const Call call{result, scale, input, scale_ub, weight, residual};
  if (has_token_rows(call.scales, transposed) &&
      try_vllm(call, {Scaling::kBlock, {}, group_size, epsilon, kDynamicNorm}))
    return;
  decline("qgemm::_declined_rms_norm_per_block_quant", result, input, weight, scale, epsilon,
          scale_ub, residual, group_size, transposed);
}

void silu_and_mul_quant(Tensor result, Tensor input, Tensor scale) {
  if (try_vllm({result, scale, input, kNone, kNone, kNone},
               {Scaling::kStatic, {}, 0, 0, {}, silu(true)}))
    return;
  decline("qgemm::_declined_silu_and_mul_quant", result, input, scale);
}

void silu_and_mul_per_block_quant(Tensor out, Tensor input, Tensor scales, int64_t group_size,
                                  MaybeTensor scale_ub, bool transposed) {
  const Call call{out, scales, input, kNone, kNone, kNone};
  if (!scale_ub && has_token_rows(call.scales, transposed) &&
      try_vllm(call, {Scaling::kBlock, {}, group_size, 0, {}, silu(false)}))
    return;
  decline("qgemm::_declined_silu_and_mul_per_block_quant", out, input, scales, group_size, scale_ub,
          transposed);
}

// For Python's Hopper backend, which has checked the call. A `block` of 0 is the whole row.
void quantize_fused(Tensor out, MaybeTensor scales, Tensor x, MaybeTensor scale_ub,
                    MaybeTensor weight, MaybeTensor residual, MaybeTensor addend, double eps,
                    bool rounds_sum, bool rounds_factor, bool rounds_result, int64_t width,
                    int64_t threads, bool paired, MaybeString gate, bool is_static, int64_t block,
                    double least_scale) {
  const SumOrder order{int(width), int(threads), paired};
  const Call call{out, scales, x, scale_ub, weight, residual, addend};
  Options options{!scales     ? Scaling::kNone
                  : is_static ? Scaling::kStatic
                  : block     ? Scaling::kBlock
                              : Scaling::kRow,
                  call.out.code() == Code::kInt8 ? kInt8Rule : kFp8Rule,
                  block,
                  eps,
                  {nullptr, 0, nullptr, 0, rounds_sum, rounds_factor, rounds_result, order},
                  {take_activation(gate, /*gated=*/true), rounds_factor}};
  options.rule.least_scale = least_scale;
  if (!try_launch(call, options)) {
    throw std::logic_error("qgemm_hopper's quantizers take only canonical arguments");
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("_rms_norm_quantize", TORCH_BOX(&rms_norm_quantize));
  library.impl("_gate_quantize", TORCH_BOX(&gate_quantize));
  library.impl("rms_norm_static_fp8_quant", TORCH_BOX(&rms_norm_static_fp8_quant));
  library.impl("fused_add_rms_norm_static_fp8_quant",
               TORCH_BOX(&fused_add_rms_norm_static_fp8_quant));
  library.impl("rms_norm_dynamic_per_token_quant", TORCH_BOX(&rms_norm_dynamic_per_token_quant));
  library.impl("rms_norm_per_block_quant", TORCH_BOX(&rms_norm_per_block_quant));
  library.impl("silu_and_mul_quant", TORCH_BOX(&silu_and_mul_quant));
  library.impl("silu_and_mul_per_block_quant", TORCH_BOX(&silu_and_mul_per_block_quant));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "quantize_fused(Tensor! out, Tensor!? scales, Tensor x, Tensor? scale_ub, Tensor? weight, "
      "Tensor!? residual, Tensor? addend, float eps, bool rounds_sum, bool rounds_factor, "
      "bool rounds_result, int width, int threads, bool paired, str? gate, bool is_static, "
      "int block, float least_scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("quantize_fused", TORCH_BOX(&quantize_fused));
}

}  // namespace qgemm::ops
