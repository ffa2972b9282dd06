// Mixed-input weights, as the dense GEMM, `linear` and the MoE layer take them.
#pragma once

#include "gemm/stage.h"
#include "torch/gemm.h"

namespace qgemm::ops {

// As Python's `Layout`.
struct WeightLayout {
  std::string_view element;
  int64_t group;
  bool fp8_tokens;
};

// Each may have an axis for experts first. Without `channel_scales` they are MX weights as they are
// stored, which need `stage`.
struct MixedViews {
  View data, records, channel_scales;
};

// Describes the weights in `gemm`, whose k and output are set, if the kernels can read them.
bool accept_mixed(const MixedViews& weights, const WeightLayout& layout, Gemm& gemm);

MxScales mx_scales_of(const View& scales);

}  // namespace qgemm::ops
