// A quantizer with a prologue. It reads its input once, and keeps it in registers.
//
// A row has `parts` CTAs. Where it has one scale they are a cluster, and each warp sends its amax
// to every CTA of it.
#pragma once

#include "quantize/prologues.cuh"
#include "quantize/scale.cuh"
#include "quantize/threads.h"
#include "sm90/cluster.cuh"
#include "sm90/dependent.cuh"

namespace qgemm::quantize {

constexpr int kMostParts = 8;  // the largest portable cluster

struct FusedParams {
  FusedQuantization fused;
  int parts;
};

class ClusterAmax {
 public:
  __device__ __forceinline__ void prepare(int parts) {
    if (threadIdx.x == 0) {
      full_.init(1);
      full_.arrive_and_expect(sizeof(float) * parts * (blockDim.x / 32));
    }
    arrive_in_cluster();
  }

  // No CTA ends before all that is sent to it has landed.
  __device__ __forceinline__ void join(Range<false>& range, int part, int parts) {
    const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
    range.join_warp();
    wait_in_cluster();
    if (lane < parts) send(lane, &warps_[part * warps + threadIdx.x / 32], range.high, full_);
    full_.wait(0);
#pragma unroll 1
    for (int i = lane; i < parts * warps; i += 32) range.include({0.0f, warps_[i]});
    range.join_warp();
  }

 private:
  Barrier full_;
  float warps_[kMostParts * kMostThreads / 32];
};

// The conversions saturate, and turn a NaN into FP8's NaN or INT8's 0.
__device__ __forceinline__ void store_quotients(const Quantization& job, int row, int column,
                                                const float (&quotients)[kPacket]) {
  const uint2 codes =
      job.code == Code::kInt8
          ? uint2{encode_tame_int8(quotients, 0), encode_tame_int8(quotients + 4, 0)}
          : uint2{encode_e4m3(quotients), encode_e4m3(quotients + 4)};
  store_codes<true>(job, row, column, kPacket, codes);
}

// For a scale that is not tame. It is a call, so that the usual path's code stays in one run.
inline __device__ __noinline__ uint2 encode_exactly(Packet<float> values, float scale,
                                                    bool integer) {
  for (float& value : values.at) value = __fdiv_rn(value, scale);
  return encode_by_reciprocal(values, 1.0f, integer);
}

template <class Prologue>
__device__ __forceinline__ void store_divided(const Quantization& job, int row, int column,
                                              const Packet<float>& values, const Scale& scale) {
  if (Prologue::kInvertsInt8Scales && job.code == Code::kInt8) {
    const uint2 codes = encode_by_reciprocal(values, scale.value, /*integer=*/true);
    return store_codes<true>(job, row, column, kPacket, codes);
  }
  if (__builtin_expect(scale.tame, true)) {
    float quotients[kPacket];
    scale.divide_tame(values, quotients);
    return store_quotients(job, row, column, quotients);
  }
  const uint2 codes = encode_exactly(values, scale.value, job.code == Code::kInt8);
  store_codes<true>(job, row, column, kPacket, codes);
}

// The kernel for kNone serves kStatic too.
template <class Prologue, Scaling kScaling, int kPackets>
__global__ void __launch_bounds__(kMostThreads)
    quantize_fused(const __grid_constant__ FusedParams params) {
  const FusedQuantization& fused = params.fused;
  const Quantization& job = fused.job;
  const unsigned parts = Prologue::kSplitsRows ? params.parts : 1, part = blockIdx.x % parts;
  const int stride = blockDim.x * kPacket;
  const Share share{int(blockIdx.x / parts), int(part * kPackets * stride + threadIdx.x * kPacket),
                    stride, job.k};
  __shared__ ClusterAmax cluster;
  if (kScaling == Scaling::kRow && parts > 1) cluster.prepare(parts);
  Prologue::prefetch(fused);

  wait_for_predecessor();
  const bool is_static = kScaling == Scaling::kNone && fused.scaling == Scaling::kStatic;
  const float given = is_static ? *job.scales.data : job.amax_bound ? *job.amax_bound : INFINITY;
  Packet<float> values[kPackets];
  Prologue::run(fused, share, values);

  if constexpr (kScaling == Scaling::kRow) {
    Range<false> range;
#pragma unroll
    for (const Packet<float>& packet : values) range.include(packet);
    parts > 1 ? cluster.join(range, part, parts) : range.join_cta();
    const Scale scale(job, range, given);
    if (share.first == 0) at_tile(job.scales, share.row, 0) = scale.value;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (share.has(i)) store_divided<Prologue>(job, share.row, share.column(i), values[i], scale);
    }
  } else if constexpr (kScaling == Scaling::kBlock) {
    const int shift = job.tile_columns == 64 ? 6 : 7;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      Range<false> range;
      range.include(values[i]);
      shift == 6 ? range.join_lanes(64 / kPacket) : range.join_lanes(128 / kPacket);
      if (!share.has(i)) continue;
      const Scale scale(job, range, given);
      const int column = share.column(i), block = column >> shift;
      if (column == block << shift) at_tile(job.scales, share.row, block) = scale.value;
      store_divided<Prologue>(job, share.row, column, values[i], scale);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (!share.has(i)) continue;
      if (is_static) {
        const uint2 codes = encode_by_reciprocal(values[i], given, job.code == Code::kInt8);
        store_codes<true>(job, share.row, share.column(i), kPacket, codes);
      } else {
        __stwb(packet_at(job.codes, job.codes_pitch, share.row, share.column(i)),
               narrow<typename Prologue::Value>(values[i]));
      }
    }
  }
}

}  // namespace qgemm::quantize
