// What the ops with a GEMM in them share: pieces of the test for a canonical call.
#pragma once

#include "gemm/launch.h"
#include "plan/portable.h"
#include "torch/abi/dispatch.h"

namespace qgemm::ops {

// How many terms int32 has room for, without and with zero points.
constexpr int kLongestInt8Sum = INT32_MAX / (128 * 128),
              kLongestShiftedSum = INT32_MAX / (255 * 128);

inline std::optional<Operands> operands_of(std::optional<Code> a, std::optional<Code> b) {
  if (!a || !b || (a == Code::kInt8) != (b == Code::kInt8)) return {};
  if (a == Code::kInt8) return Operands::kInt8;
  if (a == Code::kE4M3) return b == a ? Operands::kE4M3 : Operands::kE4M3xE5M2;
  return b == a ? Operands::kE5M2 : Operands::kE5M2xE4M3;
}

// The pitch of a single row is never used, but must still be legal.
inline int64_t pitch_of(const Matrix& matrix) {
  return matrix.rows == 1 ? round_up<int64_t>(matrix.columns, 16) : matrix.row_stride;
}

inline bool suits_tma(const Matrix& matrix, int code_bytes = 1) {
  return matrix.has_dense_rows() && pitch_of(matrix) >= matrix.columns &&
         (reinterpret_cast<uintptr_t>(matrix.data) | pitch_of(matrix) * code_bytes) % 16 == 0;
}

// out = a @ b.T with no epilogue yet, if the kernels can follow the three layouts.
inline std::optional<Gemm> gemm_of(const Matrix& a, const Matrix& b, Operands operands,
                                   const Matrix& out, Float output) {
  if (out.rows != a.rows || out.columns != b.rows) return {};
  if (!suits_tma(a, bytes_of(operands)) || !suits_tma(b, bytes_of(operands))) return {};
  if (!out.has_dense_rows() || !out.has_distinct_elements()) return {};
  return Gemm{int(a.rows),
              int(b.rows),
              int(a.columns),
              operands,
              {a.data, pitch_of(a)},
              {b.data, pitch_of(b)},
              {out.data, pitch_of(out)},
              output};
}

template <class T>
Vector<T> vector_of(const View& view) {
  if (view.absent()) return {};
  const Matrix matrix = *view.matrix();
  return {static_cast<const T*>(view.data), matrix.row_stride + matrix.column_stride};
}

inline BlockScales block_scales_of(const Matrix& matrix) {
  return {static_cast<const float*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

inline bool per_token(const View& view, int m) {
  return view.count == 1 || view.has_shape(m, 1) || view.has_shape(m);
}

inline bool per_channel(const View& view, int n) {
  return view.has_shape(n) || view.has_shape(1, n);
}

// Either may be absent, for 1.
inline bool accept_scale_vectors(const View& a_scales, const View& b_scales, Gemm& gemm) {
  const bool tokens = a_scales.is_float32() && per_token(a_scales, gemm.m);
  const bool channels =
      b_scales.is_float32() && (per_token(b_scales, gemm.n) || per_channel(b_scales, gemm.n));
  if (!(tokens || a_scales.absent()) || !(channels || b_scales.absent())) return false;
  gemm.epilogue.token_scale = vector_of<float>(a_scales);
  gemm.epilogue.channel_scale = vector_of<float>(b_scales);
  return true;
}

inline bool accept_bias(const View& bias, Gemm& gemm) {
  if (bias.absent()) return true;
  if (!bias.float_type() || !per_channel(bias, gemm.n)) return false;
  gemm.epilogue.bias = vector_of<void>(bias);
  gemm.epilogue.bias_type = *bias.float_type();
  return true;
}

inline bool accept_zero_points(const View& azp_adj, const View& azp, Gemm& gemm) {
  const bool integer = gemm.operands == Operands::kInt8;
  if (azp_adj.absent()) return azp.absent() && (!integer || gemm.k <= kLongestInt8Sum);
  if (!integer || gemm.k > kLongestShiftedSum) return false;
  if (!azp_adj.is_int32() || !per_channel(azp_adj, gemm.n)) return false;
  if (!azp.absent() && !(azp.is_int32() && per_token(azp, gemm.m))) return false;
  gemm.epilogue.column_sum = vector_of<int32_t>(azp_adj);
  gemm.epilogue.zero_point = vector_of<int32_t>(azp);
  return true;
}

// `b_scales` is [N / 128, K / 128].
inline bool accept_channel_blocks(const std::optional<Matrix>& b_scales, Gemm& gemm) {
  if (gemm.operands == Operands::kInt8 || !b_scales ||
      b_scales->rows != divide_up(gemm.n, kScaleBlock) ||
      b_scales->columns != divide_up(gemm.k, kStep)) {
    return false;
  }
  gemm.channel_blocks = block_scales_of(*b_scales);
  return true;
}

// Python's Hopper backend has checked these, and given the residual dense rows.
inline Extras extras_of(const View& row_bias, const View& residual, const View& out_scale) {
  Extras extras{vector_of<void>(row_bias)};
  if (!row_bias.absent()) extras.row_bias_type = row_bias.float_type().value();
  if (!residual.absent()) {
    extras.residual_type = residual.float_type().value();
    extras.residual = {residual.data, pitch_of(residual.matrix().value())};
  }
  extras.out_scale = static_cast<const float*>(out_scale.data);
  return extras;
}

template <class AnyGemm>
bool try_launch(const std::optional<AnyGemm>& gemm, int device) {
  if (gemm) launch(*gemm, OnDevice(device).stream());
  return gemm.has_value();
}

// For an op of Python's Hopper backend, which has asked `activations` for the names.
inline Activation take_activation(const MaybeString& name, bool gated) {
  return name ? activation_named(take_string(*name), gated).value() : Activation::kNone;
}

}  // namespace qgemm::ops
