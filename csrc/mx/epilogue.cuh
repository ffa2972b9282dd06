// Adds the slices of K in order, then the bias, and writes the result.
//
// Warp w of every block sends its sums to block w % split, as in gemm/scheduler/split_k.cuh. They
// wait in shared memory even without a split, so that one short loop serves every tile.
#pragma once

#include "epilogue/arithmetic.h"
#include "formats/floats.cuh"
#include "formats/mx.cuh"
#include "mx/block.cuh"

namespace qgemm::mx {

// Of a thread's two rows.
__device__ __forceinline__ float2 read_biases(const Product& product, int group, int channel) {
  if (!product.bias.data) return {kNoBias, kNoBias};
  const int first = min(channel, product.n - 1);
  const int second = product.gated ? first + product.n : min(channel + 1, product.n - 1);
  const auto bias = [&](int row) {
    return read_float(product.bias.data, group * product.bias_stride + row * product.bias.stride,
                      product.bias_type);
  };
  return {bias(first), bias(second)};
}

// Staged rows are padded with zeros, which the channels past the edge write.
__device__ __forceinline__ void write_gated(const Product& product, int token, int channel,
                                            float2 sums) {
  if (channel >= product.out.pitch) return;
  const float value = channel < product.n ? gate_value(product.gate, sums.x, sums.y) : 0.0f;
  uint16_t* const to = static_cast<uint16_t*>(product.out.data) +
                       (token << product.halved) * product.out.pitch + place_for_e2m1(channel);
  if (product.halved) {
    const uint32_t halves = halve(value);
    to[0] = halves, to[product.out.pitch] = halves >> 16;
  } else {
    to[0] = __bfloat16_as_ushort(__nv_bfloat16(value));
  }
}

__device__ __forceinline__ void write_pair(const Params& params, int token, int channel,
                                           float2 sums) {
  const Product& product = params.product;
  if (channel >= product.n) return;
  const bool both = channel + 1 < product.n;
  const int64_t at = token * product.out.pitch + channel;
  if (product.accumulate) {
    sums.x += read_float(product.out.data, at, product.output);
    sums.y += read_float(product.out.data, at + both, product.output);
  }
  const auto store = [&](auto* to, auto pair) {
    if (both && params.paired_output) {
      *reinterpret_cast<decltype(pair)*>(to + at) = pair;
    } else {
      to[at] = pair.x;
      if (both) to[at + 1] = pair.y;
    }
  };
  void* const out = product.out.data;
  if (product.output == Float::kFP32) return store(static_cast<float*>(out), sums);
  if (product.output == Float::kFP16)
    return store(static_cast<__half*>(out), __float22half2_rn(sums));
  store(static_cast<__nv_bfloat16*>(out), __float22bfloat162_rn(sums));
}

// One thread does this before the block's first step.
template <class C>
__device__ __forceinline__ void expect_parts(const Params& params, const Memory<C>& memory,
                                             const Work<C>& work) {
  const int owned_warps = (C::kWarps + params.split - 1 - work.slice) / params.split;
  const int part_bytes = divide_up(work.tokens, 8) * 32 * sizeof(float4);
  memory.header().parts.arrive_and_expect(owned_warps * params.split * part_bytes);
}

template <class C>
__device__ __forceinline__ void finish(const Params& params, const Memory<C>& memory,
                                       const Work<C>& work, int owner, int channel, float2 biases,
                                       const float (&sums)[C::kTokens / 2]) {
  constexpr int kPart = C::kPartBytes / sizeof(float4);
  const Product& product = params.product;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = params.split;
  float4* const inbox = reinterpret_cast<float4*>(split > 1 ? memory.inbox() : memory.weights(0)) +
                        (warp - owner) * kPart + lane;
  if (split == 1) named_barrier_sync<32 * C::kWarps>(1);
#pragma unroll
  for (int j = 0; j < C::kTokens / 8; ++j) {
    if (8 * j >= work.tokens) break;
    const float4 quad{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
    float4* const to = inbox + work.slice * kPart + 32 * j;
    if (split > 1) {
      send(owner, to, reinterpret_cast<const uint4&>(quad), memory.header().parts);
    } else {
      *to = quad;
    }
  }
  if (work.slice != owner) return;
  if (split > 1) memory.header().parts.wait(0);

#pragma unroll 1
  for (int column = 2 * (lane % 4); column < work.tokens; column += 8) {
    float4 total = inbox[column / 8 * 32];
#pragma unroll 1
    for (int slice = 1; slice < split; ++slice) {
      const float4 part = inbox[slice * kPart + column / 8 * 32];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    if (product.halved) total.x += total.y, total.z += total.w;
    const int count = product.halved ? 1 : min(2, work.tokens - column);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i == count) break;
      const int token = (work.first_token + column + i) >> product.halved;
      const float2 pair{(i ? total.y : total.x) + biases.x, (i ? total.w : total.z) + biases.y};
      if (C::kElement == Element::kE2M1 && product.gated) {
        write_gated(product, token, channel, pair);
      } else {
        write_pair(params, token, channel, pair);
      }
    }
  }
}

}  // namespace qgemm::mx
