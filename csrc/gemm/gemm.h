// One scaled GEMM, as raw pointers: out = epilogue(a @ b.T), with a [m, k] and b [n, k].
#pragma once

#include <cstdint>

#include "epilogue/params.h"
#include "formats/decoders.h"
#include "formats/types.h"
#include "plan/tile.h"

namespace qgemm {

// Strides and pitches count elements.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;
};

// A scale for each token, or each 128 channels, and each 128 of K. Tokens count from the first
// group's, so their `group_stride` is 0 unless the scales of `group_rows` tokens lie together.
struct BlockScales {
  const float* data = nullptr;
  int64_t stride = 0, k_stride = 0, group_stride = 0;
};

// Records of scales [groups, rows, pitch]: a row for each span of K, a record for each channel.
struct ScaleRecords {
  const void* data;
  ScaleType type;
  int record_bytes;
  int64_t span;
  int rows, pitch;
};

// Weights that are not of the tokens' type.
struct MixedWeights {
  int decoder = kNoDecoder;
  int row_bytes;
  ScaleRecords scales;
};

// The inputs that only an extended epilogue takes. Null data is absent:
//   out = (activation(scaled + bias + row_bias) + residual) / *out_scale
struct Extras {
  Vector<void> row_bias;  // one for each token
  Float row_bias_type = Float::kFP32, residual_type = Float::kFP32;
  Rows<const void> residual{};  // it may be `out`
  const float* out_scale = nullptr;
};

struct Gemm {
  int m, n, k;
  Operands operands;
  Rows<const void> a, b;  // rows start on 16 bytes, as TMA needs
  Rows<void> out;
  Float output;

  EpilogueParams epilogue;

  BlockScales token_blocks, channel_blocks;
  bool fast_accum = true;
  MixedWeights mixed;
  // For 8-bit operands. An int32 output takes INT8's sums, with zero points and nothing else.
  Extras extras;
  // For a gated epilogue in a tile that `requantizes`: a scale for each 128 E4M3 codes of `out`.
  Rows<float> out_scales{};

  bool is_extended() const {
    return extras.row_bias.data || extras.residual.data || extras.out_scale ||
           output > Float::kFP32;
  }

  // Whether each of these rows starts and ends on `bytes`.
  template <class T>
  QGEMM_PORTABLE bool aligned(Rows<T> rows, Float type, int bytes = 16) const {
    const int64_t size = bytes_of(type);
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.pitch * size | n * size) % bytes == 0;
  }
  bool aligned_output() const { return aligned(out, output); }
  QGEMM_PORTABLE bool aligned_residual() const {
    return aligned(extras.residual, extras.residual_type);
  }
};

// A GEMM with 2:4 weights, and no zero points or block scales. `gemm.b` has the k / 2 values
// that each channel keeps. docs/formats.md gives the layout of their positions.
struct SparseGemm {
  Gemm gemm;
  const uint8_t* positions;  // [spans(), rows(), kSpanBytes], starting on 16 bytes

  int spans() const { return round_up(divide_up(gemm.k, kSpan), 4); }
  int rows() const { return round_up(gemm.n, kStripRows); }
};

// int32 or int64 values.
struct Indices {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  QGEMM_PORTABLE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

// vLLM's strides between the rows of each group: of its tokens, its weights and its output.
struct RowStrides {
  Indices a, b, out;

  // Whether they are absent, or those of the whole tensors.
  QGEMM_PORTABLE bool match(const Gemm& gemm, int group) const {
    return !a.data || ((a[group] == gemm.a.pitch) & (b[group] == gemm.b.pitch) &
                       (out[group] == gemm.out.pitch));
  }
};

struct RowRange {
  int start, end;
};

// A group's rows by its start and its problem size, clamped to those that exist.
QGEMM_PORTABLE RowRange sized_rows(const Indices& starts, const int32_t* sizes, int group,
                                   const Gemm& gemm) {
  const auto clamp = [&](int64_t row, int least) -> int {
    return row < least ? least : row < gemm.m ? row : gemm.m;
  };
  const int start = clamp(starts[group], 0);
  return {start, clamp(int64_t(start) + sizes[3 * group] + sizes[3 * group + 1] - gemm.n, start)};
}

// A GEMM for each group of tokens. `gemm` has all the tokens and the first group's weights.
struct GroupedGemm {
  Gemm gemm;
  int groups;
  int64_t weights_stride;  // from one group to the next: a multiple of 16
  // Each group's end, which counts as no less than the one before, and no more than m. Or, with
  // vLLM's problem sizes [groups, 3], its start: the first two of those add up to its rows plus n.
  Indices bounds;
  const int32_t* problem_sizes;
  bool clears_rest;   // whether the rows past the last end become zero
  int expected_rows;  // in all groups, for the planner; 0 if those of masked ones are unknown

  // For the first GEMM of an MoE layer, whose `clears_rest` is false. If given, a token's codes are
  // row `sources[token]` of `a`. It needs a k that the kernel's step divides.
  const int* sources = nullptr;

  // With problem sizes, vectors of scales and no bias.
  RowStrides strides;

  // If not 0, group g starts at row g * group_rows, and `bounds` counts its rows, up to that many.
  // Without `bounds` the groups are full: a batch. `clears_rest` must be false.
  int group_rows = 0;

  // Whether `bounds` were written before the kernel just ahead of this one let it start.
  bool early_bounds = false;

  bool is_extended() const {
    const EpilogueParams& epilogue = gemm.epilogue;
    return gemm.is_extended() || epilogue.column_sum.data ||
           epilogue.activation != Activation::kNone;
  }
};

}  // namespace qgemm
