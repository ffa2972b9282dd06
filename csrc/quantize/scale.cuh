// From the range of some values to their scale, and from a scale to exact quotients.
#pragma once

#include "quantize/packet.cuh"

namespace qgemm::quantize {

// The least and the greatest of some values if kSigned, and else only their greatest magnitude.
template <bool kSigned>
struct Range {
  float low = kSigned ? INFINITY : 0.0f, high = kSigned ? -INFINITY : 0.0f;

  __device__ __forceinline__ void include(Range other) {
    if (kSigned) low = smaller(low, other.low);
    high = larger(high, kSigned ? other.high : fabsf(other.high));
  }

  template <class T>
  __device__ __forceinline__ void include(const Packet<T>& packet) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (float value : packet.at) include({value, value});
    } else {  // two values an instruction
      using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
      const Pair* pairs = reinterpret_cast<const Pair*>(packet.at);
      const auto top = [&](int i) { return kSigned ? pairs[i] : __habs2(pairs[i]); };
      const Pair lows =
          __hmin2_nan(__hmin2_nan(pairs[0], pairs[1]), __hmin2_nan(pairs[2], pairs[3]));
      const Pair highs = __hmax2_nan(__hmax2_nan(top(0), top(1)), __hmax2_nan(top(2), top(3)));
      include({float(__hmin_nan(lows.x, lows.y)), float(__hmax_nan(highs.x, highs.y))});
    }
  }

  // Joins the ranges of each aligned run of `lanes` lanes, a power of two.
  __device__ __forceinline__ void join_lanes(int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) {
      include({kSigned ? __shfl_xor_sync(~0u, low, step) : low, __shfl_xor_sync(~0u, high, step)});
    }
  }

  // Joins a whole warp's in one step, as integers that sort as the floats do.
  __device__ __forceinline__ void join_warp() {
    const auto sortable = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    // max.NaN gives the NaN with every payload bit set, which sorts last.
    const auto largest = [&](float value) {
      return __int_as_float(
          sortable(__reduce_max_sync(~0u, sortable(__float_as_int(larger(value, value))))));
    };
    if (kSigned) low = -largest(-low);
    high = largest(high);
  }

  __device__ __forceinline__ void join_cta() {
    __shared__ float2 warps[32];
    join_warp();
    if (blockDim.x == 32) return;
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {low, high};
    __syncthreads();
    const float2 other = warps[min(threadIdx.x % 32, blockDim.x / 32 - 1)];
    low = kSigned ? other.x : low, high = other.y;
    join_warp();
  }

  __device__ __forceinline__ float amax() const { return larger(fabsf(low), fabsf(high)); }
};

__device__ __forceinline__ float symmetric_scale(const ScaleRule& rule, float amax, float bound) {
  const float top = smaller(larger(amax, rule.least_amax), bound);
  const float scale = larger(__fdiv_rn(top, rule.highest), rule.least_scale);
  if (!rule.power_of_two || isnan(scale)) return scale;
  return __uint_as_float(__float_as_uint(scale) + 0x7FFFFF & 0xFF800000);
}

// Correctly rounded. One Newton step on x * (1 / scale) is exact unless it under- or overflows,
// which in a tame tile only quotients far below the least code do.
__device__ __forceinline__ float tame_quotient(float x, float scale, float reciprocal) {
  const float guess = x * reciprocal;
  return fmaf(-fmaf(guess, scale, -x), reciprocal, guess);  // keeps a -0
}

class Scale {
 public:
  template <bool kSigned>
  __device__ __forceinline__ Scale(const Quantization& job, Range<kSigned> range, float bound) {
    constexpr float kNarrowestRange = 0x1p-16f, kTame = 0x1p60f;
    const float amax = range.amax();
    if (kSigned && job.zero_points.data) {
      if (job.rule.span_zero || range.high - range.low <= kNarrowestRange * amax) {
        range.include({0.0f, 0.0f});
      }
      const float width = range.high - range.low;
      value = isinf(width) ? __fdiv_rn(range.high, 255.0f) - __fdiv_rn(range.low, 255.0f)
                           : __fdiv_rn(width, 255.0f);
      value = larger(value, job.rule.least_scale);
      zero_point = __float2int_rn(-128.0f - __fdiv_rn(range.low, value));
    } else {
      value = symmetric_scale(job.rule, amax, bound);
    }
    tame = amax < kTame && value < kTame && value > 1.0f / kTame;
    reciprocal_ = __frcp_rn(value);
    truncates_ = job.rule.truncates;
  }

  template <class T>
  __device__ __forceinline__ void divide_tame(const Packet<T>& packet,
                                              float (&quotients)[kPacket]) const {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) quotients[i] = tame_quotient(packet[i], value, reciprocal_);
  }

  template <class T>
  __device__ __forceinline__ void divide(const Packet<T>& packet,
                                         float (&quotients)[kPacket]) const {
    if (tame) {
      divide_tame(packet, quotients);
    } else {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) quotients[i] = __fdiv_rn(packet[i], value);
    }
    if (!truncates_) return;
#pragma unroll
    for (float& quotient : quotients) quotient = truncf(quotient);
  }

  __device__ __forceinline__ void write(const Quantization& job, int row, int column) const {
    at_tile(job.scales, row, column) = value;
    if (job.zero_points.data) at_tile(job.zero_points, row, column) = zero_point;
  }

  float value;
  int32_t zero_point = 0;
  bool tame;  // every value is finite, and neither they nor the scale are near float32's limits

 private:
  float reciprocal_;
  bool truncates_;
};

}  // namespace qgemm::quantize
