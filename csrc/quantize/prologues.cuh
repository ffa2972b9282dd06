// What a fused quantizer does first. Each prologue leaves a thread's packets of one row in float32.
#pragma once

#include "quantize/fused.h"
#include "quantize/ordered_sum.cuh"
#include "quantize/packet.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scan.cuh"

namespace qgemm::quantize {

// Which packets those are. Past the row's end they hold zeros.
struct Share {
  int row, first, stride, k;

  __device__ __forceinline__ int column(int packet) const { return first + packet * stride; }
  __device__ __forceinline__ bool has(int packet) const { return column(packet) < k; }
};

template <class T>
__device__ __forceinline__ uint4 narrow(const Packet<float>& values) {
  uint4 words;
#pragma unroll
  for (int i = 0; i < kPacket / 2; ++i) {
    const float2 two{values.at[2 * i], values.at[2 * i + 1]};
    if constexpr (std::is_same_v<T, __half>) {
      reinterpret_cast<__half2*>(&words)[i] = __float22half2_rn(two);
    } else {
      reinterpret_cast<__nv_bfloat162*>(&words)[i] = __float22bfloat162_rn(two);
    }
  }
  return words;
}

template <class T>
__device__ __forceinline__ Packet<float> widen(uint4 words) {
  Packet<float> values;
#pragma unroll
  for (int i = 0; i < kPacket / 2; ++i) {
    const uint32_t word = reinterpret_cast<const uint32_t*>(&words)[i];
    const float2 two = std::is_same_v<T, __half>
                           ? __half22float2(reinterpret_cast<const __half2&>(word))
                           : float2{__uint_as_float(word << 16), __uint_as_float(word & ~0xFFFF)};
    values.at[2 * i] = two.x, values.at[2 * i + 1] = two.y;
  }
  return values;
}

template <class T>
__device__ __forceinline__ void round_to(Packet<float>& values) {
  values = widen<T>(narrow<T>(values));
}

template <class T>
__device__ __forceinline__ void add_to(Packet<float>& values, uint4 words) {
  const Packet<float> terms = widen<T>(words);
#pragma unroll
  for (int j = 0; j < kPacket; ++j) values.at[j] += terms.at[j];
}

// The packet at `column` of a 16-bit matrix's row.
__device__ __forceinline__ uint4* packet_at(const void* data, int64_t pitch, int row, int column) {
  return reinterpret_cast<uint4*>(static_cast<uint16_t*>(const_cast<void*>(data)) + row * pitch +
                                  column);
}

// The sum of a value for each packet of a CTA's row. Each run of 32 packets is added first, and
// then the runs, so the order is the same however many packets a thread has.
template <int kPackets>
__device__ __forceinline__ float sum_over_row(const float (&values)[kPackets]) {
  __shared__ float runs[32 * kPackets];
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    const float sum = sum_over_warp(values[i]);
    if (lane == 0) runs[i * warps + threadIdx.x / 32] = sum;
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (lane + 32 * i < kPackets * warps) sum += runs[lane + 32 * i];
  }
  return sum_over_warp(sum);
}

// kUsual: it has no order and rounds at most the sum, so the kernel has no code for anything else.
// Only a usual one has an addend, whose registers would cost the others a CTA of each SM.
template <class T, bool kUsual, bool kAddend = false>
struct NormPrologue {
  using Value = T;
  static constexpr bool kSplitsRows = false, kInvertsInt8Scales = !kUsual;

  // A layer's weights have left L2 since its last token. Fetching them reads no value.
  static __device__ __forceinline__ void prefetch(const FusedQuantization& fused) {
    constexpr int kLine = 64;  // values
    if (blockIdx.x == 0 && threadIdx.x * kLine < fused.job.k) {
      prefetch_to_l2(packet_at(fused.norm.weight, 0, 0, threadIdx.x * kLine));
    }
  }

  template <int kPackets>
  static __device__ __forceinline__ void run(const FusedQuantization& fused, Share share,
                                             Packet<float> (&values)[kPackets]) {
    const Quantization& job = fused.job;
    const Norm& norm = fused.norm;
    const auto residual = [&](int i) {
      return packet_at(norm.residual, norm.residual_pitch, share.row, share.column(i));
    };
    uint4 x[kPackets] = {}, more[kPackets] = {}, earlier[kPackets] = {}, weights[kPackets] = {};
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (!share.has(i)) continue;
      x[i] = __ldcg(packet_at(job.x, job.x_pitch, share.row, share.column(i)));
      if (kAddend) {
        more[i] = __ldcg(packet_at(norm.addend, job.x_pitch, share.row, share.column(i)));
      }
      if (norm.residual) earlier[i] = __ldcg(residual(i));
      weights[i] = __ldca(packet_at(norm.weight, 0, 0, share.column(i)));
    }

    float squares[kPackets] = {};
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      values[i] = widen<T>(x[i]);
      if (kAddend) add_to<T>(values[i], more[i]);
      if (norm.residual) {
        add_to<T>(values[i], earlier[i]);
        const uint4 sum = narrow<T>(values[i]);
        if (share.has(i)) __stwb(residual(i), sum);
        if (kUsual ? !kAddend : norm.rounds_sum) values[i] = widen<T>(sum);
      }
#pragma unroll
      for (float value : values[i].at) squares[i] = fmaf(value, value, squares[i]);
      if (!kUsual && share.has(i)) shared_row()[share.column(i) / kPacket] = values[i];
    }

    const float total = kUsual ? sum_over_row(squares) : sum_squares_in_order(norm.order, job.k);
    const float factor = rsqrtf(__fdiv_rn(total, job.k) + norm.eps);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const Packet<float> weight = widen<T>(weights[i]);
#pragma unroll
      for (float& value : values[i].at) value *= factor;
      if (!kUsual && norm.rounds_normal) round_to<T>(values[i]);
#pragma unroll
      for (int j = 0; j < kPacket; ++j) values[i].at[j] *= weight.at[j];
      if (!kUsual && norm.rounds_result) round_to<T>(values[i]);
    }
  }
};

// kUsual: SiLU with no rounding, and the kernel has no code for anything else.
template <class T, bool kUsual>
struct GatePrologue {
  using Value = T;
  static constexpr bool kSplitsRows = true, kInvertsInt8Scales = false;

  static __device__ __forceinline__ void prefetch(const FusedQuantization&) {}

  template <int kPackets>
  static __device__ __forceinline__ void run(const FusedQuantization& fused, Share share,
                                             Packet<float> (&values)[kPackets]) {
    const Quantization& job = fused.job;
    uint4 gates[kPackets] = {}, ups[kPackets] = {};
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      if (!share.has(i)) continue;
      gates[i] = __ldcg(packet_at(job.x, job.x_pitch, share.row, share.column(i)));
      ups[i] = __ldcg(packet_at(job.x, job.x_pitch, share.row, job.k + share.column(i)));
    }
#pragma unroll
    for (int i = 0; i < kPackets; ++i) values[i] = gated(fused.gate, gates[i], ups[i]);
  }

  static __device__ __forceinline__ Packet<float> gated(Glu gate, uint4 gates, uint4 ups) {
    Packet<float> values = widen<T>(gates);
    const Packet<float> up = widen<T>(ups);
    const auto apply = [&](auto formula) {
#pragma unroll
      for (int j = 0; j < kPacket; ++j) values.at[j] = formula.gate(values.at[j], up.at[j]);
    };
    if (kUsual) {
      apply(Silu{});
    } else if (!gate.rounds) {
      with_activation(gate.activation, apply);
    } else {  // with the bits of torch's own SiLU, which the faster formula may round away from
#pragma unroll
      for (float& value : values.at) value = __fdiv_rn(value, 1.0f + expf(-value));
      round_to<T>(values);
#pragma unroll
      for (int j = 0; j < kPacket; ++j) values.at[j] *= up.at[j];
      round_to<T>(values);
    }
    return values;
  }
};

}  // namespace qgemm::quantize
