// The quantizers' ops. They only accept or decline: every error message is Python's.
#include "quantize/quantize.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "torch/abi/dispatch.h"

namespace qgemm::ops {
namespace {

using Launcher = void (*)(const Quantization&, cudaStream_t);

// The rules of vLLM's ops.
constexpr ScaleRule kSaturate{-INFINITY, INFINITY, 0, 0, false, false};
constexpr ScaleRule kFp8{-448, 448, 0, FLT_MIN, false, false};
constexpr ScaleRule kFp8Token{-448, 448, 0, 1.0f / (448 * 512), false, false};
constexpr ScaleRule kInt8{-128, 127, 0, FLT_MIN, false, false};
constexpr float kLeastPowerOfTwoScale = 1e-10f;

constexpr int64_t kWholeAxis = INT32_MAX;

// Builds a job from tensors. It stays `valid` while the kernels can follow them as they are.
class Job {
 public:
  Job(const View& codes, const View& x, ScaleRule rule, int64_t tile_rows, int64_t tile_columns)
      : device_(x.device) {
    const auto from = x.matrix(), to = codes.matrix();
    valid_ = x.rank >= 2 && codes.rank >= 2 && from && to && x.float_type() && codes.code() &&
             from->has_dense_rows() && to->has_dense_rows() && to->has_distinct_elements() &&
             to->columns == from->columns && to->rows >= from->rows;
    if (!valid_) return;
    job_ = {int(from->rows),
            int(from->columns),
            from->data,
            from->row_stride,
            *x.float_type(),
            to->data,
            to->row_stride,
            *codes.code(),
            int(std::min(tile_rows, from->rows)),
            int(std::min(tile_columns, from->columns))};
    job_.rule = rule;
  }

  Job& require(bool condition) {
    valid_ = valid_ && condition;
    return *this;
  }

  Job& with_scales(const View& scales) {
    job_.scales = grid_of<float>(scales);
    return require(scales.is_float32());
  }

  Job& with_zero_points(const View& azp) {
    if (azp.absent()) return *this;
    job_.zero_points = grid_of<int32_t>(azp);
    return require(azp.is_int32());
  }

  Job& with_bound(const View& bound) {
    job_.amax_bound = static_cast<const float*>(bound.data);
    return require(bound.absent() || (bound.is_float32() && bound.count == 1));
  }

  // Returns whether it ran.
  bool run(Launcher launcher) const {
    if (!valid_) return false;
    const OnDevice guard(device_);
    launcher(job_, guard.stream());
    return true;
  }

 private:
  // An entry for each tile. More rows than that are left alone.
  template <class T>
  Grid<T> grid_of(const View& view) {
    const auto matrix = view.matrix();
    require(valid_ && matrix && matrix->rows >= divide_up(job_.m, job_.tile_rows) &&
            matrix->columns == divide_up(job_.k, job_.tile_columns));
    if (!valid_) return {};
    return {static_cast<T*>(matrix->data), matrix->row_stride, matrix->column_stride};
  }

  Quantization job_{};
  int device_;
  bool valid_;
};

bool writable(const View& view) {
  const auto matrix = view.matrix();
  return view.absent() || (matrix && matrix->has_distinct_elements());
}

bool try_static(const View& codes, const View& x, const View& scale, const View& azp, Code code) {
  return try_here({&codes}, {&x, &scale, &azp}, [&] {
    return Job(codes, x, kSaturate, kWholeAxis, kWholeAxis)
        .require(codes.code() == code && scale.count == 1 && (azp.absent() || azp.count == 1))
        .with_scales(scale)
        .with_zero_points(azp)
        .run(quantize_static);
  });
}

bool try_dynamic(Launcher launcher, const View& codes, const View& x, const View& scales,
                 const View& azp, const View& bound, Code code, ScaleRule rule, int64_t tile_rows,
                 int64_t tile_columns) {
  return try_here({&codes, &scales, &azp}, {&x, &bound}, [&] {
    return Job(codes, x, rule, tile_rows, tile_columns)
        .require(codes.code() == code && writable(scales) && writable(azp))
        .with_scales(scales)
        .with_zero_points(azp)
        .with_bound(bound)
        .run(launcher);
  });
}

const MaybeTensor kNone;

void static_scaled_fp8_quant(Tensor result, Tensor input, Tensor scale,
                             std::optional<std::vector<int64_t>> group_shape) {
  const bool whole = !group_shape || *group_shape == std::vector<int64_t>{-1, -1};
  if (whole && try_static(result, input, scale, kNone, Code::kE4M3)) return;
  decline("qgemm::_declined_static_scaled_fp8_quant", result, input, scale, group_shape);
}

void static_scaled_int8_quant(Tensor result, Tensor input, Tensor scale, MaybeTensor azp) {
  if (try_static(result, input, scale, azp, Code::kInt8)) return;
  decline("qgemm::_declined_static_scaled_int8_quant", result, input, scale, azp);
}

void dynamic_scaled_fp8_quant(Tensor result, Tensor input, Tensor scale) {
  if (try_dynamic(quantize_tensor, result, input, scale, kNone, kNone, Code::kE4M3, kFp8,
                  kWholeAxis, kWholeAxis))
    return;
  decline("qgemm::_declined_dynamic_scaled_fp8_quant", result, input, scale);
}

void dynamic_per_token_scaled_fp8_quant(Tensor result, Tensor input, Tensor scale,
                                        MaybeTensor scale_ub) {
  if (try_dynamic(quantize_tiles, result, input, scale, kNone, scale_ub, Code::kE4M3, kFp8Token, 1,
                  kWholeAxis))
    return;
  decline("qgemm::_declined_dynamic_per_token_scaled_fp8_quant", result, input, scale, scale_ub);
}

void dynamic_scaled_int8_quant(Tensor result, Tensor input, Tensor scale, MaybeTensor azp) {
  if (try_dynamic(quantize_tiles, result, input, scale, azp, kNone, Code::kInt8, kInt8, 1,
                  kWholeAxis))
    return;
  decline("qgemm::_declined_dynamic_scaled_int8_quant", result, input, scale, azp);
}

void per_token_group_fp8_quant(Tensor input, Tensor output_q, Tensor output_s, int64_t group_size,
                               double eps, double fp8_min, double fp8_max, bool scale_ue8m0,
                               bool transposed, bool tma_aligned) {
  const bool sound = group_size >= 1 && eps >= 0 && std::isfinite(eps) && fp8_min >= kFp8.lowest &&
                     fp8_min <= 0 && fp8_max > 0 && fp8_max <= kFp8.highest &&
                     output_s.dim() >= 2 && output_s.numel() <= kLargestSize;
  const ScaleRule rule{float(fp8_min), float(fp8_max),
                       float(eps),     scale_ue8m0 ? kLeastPowerOfTwoScale : FLT_MIN,
                       scale_ue8m0,    false};
  if (sound && try_dynamic(quantize_tiles, output_q, input, output_s, kNone, kNone, Code::kE4M3,
                           rule, 1, group_size))
    return;
  decline("qgemm::_declined_per_token_group_fp8_quant", input, output_q, output_s, group_size, eps,
          fp8_min, fp8_max, scale_ue8m0, transposed, tma_aligned);
}

void per_token_group_quant_int8(Tensor input, Tensor output_q, Tensor output_s, int64_t group_size,
                                double eps, double int8_min, double int8_max) {
  const bool sound = group_size >= 1 && eps >= 0 && std::isfinite(eps) &&
                     int8_min == kInt8.lowest && int8_max == kInt8.highest && output_s.dim() >= 2 &&
                     output_s.numel() <= kLargestSize;
  ScaleRule rule = kInt8;
  rule.least_amax = eps, rule.truncates = true;
  if (sound && try_dynamic(quantize_tiles, output_q, input, output_s, kNone, kNone, Code::kInt8,
                           rule, 1, group_size))
    return;
  decline("qgemm::_declined_per_token_group_quant_int8", input, output_q, output_s, group_size, eps,
          int8_min, int8_max);
}

// For Python's Hopper backend, which has checked the call.
template <Launcher kLauncher>
void quantize(Tensor codes, Tensor scales, MaybeTensor azp, Tensor x, MaybeTensor scale_ub,
              int64_t tile_rows, int64_t tile_columns, double lowest, double highest,
              double least_amax, double least_scale, bool power_of_two, bool span_zero,
              bool truncates) {
  const ScaleRule rule{float(lowest), float(highest), float(least_amax), float(least_scale),
                       power_of_two,  span_zero,      truncates};
  Job job(codes, x, rule, tile_rows, tile_columns);
  if (!job.with_scales(scales).with_zero_points(azp).with_bound(scale_ub).run(kLauncher)) {
    throw std::logic_error("qgemm_hopper's quantizers take only canonical arguments");
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("static_scaled_fp8_quant", TORCH_BOX(&static_scaled_fp8_quant));
  library.impl("static_scaled_int8_quant", TORCH_BOX(&static_scaled_int8_quant));
  library.impl("dynamic_scaled_fp8_quant", TORCH_BOX(&dynamic_scaled_fp8_quant));
  library.impl("dynamic_per_token_scaled_fp8_quant",
               TORCH_BOX(&dynamic_per_token_scaled_fp8_quant));
  library.impl("dynamic_scaled_int8_quant", TORCH_BOX(&dynamic_scaled_int8_quant));
  library.impl("per_token_group_fp8_quant", TORCH_BOX(&per_token_group_fp8_quant));
  library.impl("per_token_group_quant_int8", TORCH_BOX(&per_token_group_quant_int8));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  const std::string rest =
      "Tensor x, Tensor? scale_ub, int tile_rows, int tile_columns, float lowest, float highest, "
      "float least_amax, float least_scale, bool power_of_two, bool span_zero, "
      "bool truncates) -> ()";
  library.def(("quantize_static(Tensor! codes, Tensor scales, Tensor? azp, " + rest).c_str());
  library.def(("quantize_tensor(Tensor! codes, Tensor! scales, Tensor? azp, " + rest).c_str());
  library.def(("quantize_tiles(Tensor! codes, Tensor! scales, Tensor!? azp, " + rest).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("quantize_static", TORCH_BOX(&quantize<quantize_static>));
  library.impl("quantize_tensor", TORCH_BOX(&quantize<quantize_tensor>));
  library.impl("quantize_tiles", TORCH_BOX(&quantize<quantize_tiles>));
}

}  // namespace qgemm::ops
