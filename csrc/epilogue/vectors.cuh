// What the loaders' warps share, and the one that feeds a CTA its epilogue's vectors. Each family
// loads its own operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/cta.cuh"
#include "sm90/dependent.cuh"

namespace qgemm::tiled {

// The CTA has at least one.
template <class C, class Load>
__device__ __forceinline__ void for_each_tile(const Cta<C>& cta, Load load) {
  int cluster_tile = cta.first_tile();
#pragma unroll 1
  do {
    load(cta.schedule.origin_of(cta, cluster_tile));
    cluster_tile = cta.next_tile(cluster_tile);
  } while (cta.exists(cluster_tile));
}

// What the operands' warp does after its last load.
template <class C>
__device__ __forceinline__ void close_stages(const Cta<C>& cta, Cursor cursor) {
  const auto& params = cta.params;
  Header<C>& header = cta.header();
  if constexpr (C::kPromoted) {  // its consumers wait for each stage a step early
    header.empty[cursor.stage].wait(cursor.parity);
    if (cute::elect_one_sync()) header.full[cursor.stage].arrive();
  }

  // The CTA must outlive its partners' last arrivals on its barriers.
  if (cta.partners() == 1) return;
#pragma unroll 1
  for (int i = 0; i < params.stages; ++i, cursor.advance(params.stages)) {
    header.empty[cursor.stage].wait(cursor.parity);
  }
}

template <int kCount, class T, class Index>
__device__ __forceinline__ void load_vector(T (&to)[kCount], Vector<T> from, Index index, T absent,
                                            int lane) {
#pragma unroll 1
  for (int i = lane; i < kCount; i += 32) {
    if (from.data) {
      copy_word(to + i, from.data + index(i) * from.stride);
    } else {
      to[i] = absent;
    }
  }
}

// All of a lane's loads are in flight before the first is widened.
template <int kCount, class Index>
__device__ __forceinline__ void load_16_bit_bias(float (&to)[kCount], const Gemm& gemm,
                                                 const void* bias, Index index, int lane) {
  uint16_t bits[divide_up(kCount, 32)];
  const auto* from = static_cast<const uint16_t*>(bias);
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    bits[i / 32] = from[index(i + lane) * gemm.bias.stride];
  }
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    if (i + lane >= kCount) break;
    to[i + lane] = gemm.bias_type == Float::kBF16 ? float(__ushort_as_bfloat16(bits[i / 32]))
                                                  : float(__ushort_as_half(bits[i / 32]));
  }
}

// Each lane arrives for its plain stores, and again as its copies land.
constexpr int kVectorArrivals = 2 * 32;

// Strides, absent inputs and the bias's type all end here, so the epilogue has one form.
template <class C>
__device__ __forceinline__ void load_vectors(const Cta<C>& cta) {
  const Gemm& gemm = cta.params.gemm;
  Header<C>& header = cta.header();
  const int lane = cta.lane;
  unsigned tile = 0;
  for_each_tile(cta, [&](typename C::Origin origin) {
    const int set = tile % C::kVectorSets;
    Vectors<C>& to = header.vectors[set];
    const auto token = [&](int i) { return min(origin.token + i, gemm.m - 1); };
    const auto channel = [&](int i) { return cta.weight_row(origin.channel + i); };
    wait_for_predecessor();
    header.vectors_empty[set].wait(tile / C::kVectorSets & 1 ^ 1);
    load_vector(to.token_scale, gemm.token_scale, token, kNoScale, lane);
    load_vector(to.channel_scale, {cta.schedule.channel_scale(origin), gemm.channel_scale.stride},
                channel, kNoScale, lane);
    if (C::kInteger && C::kZeroPoints && gemm.column_sum.data) {
      load_vector(to.zero_point, gemm.zero_point, token, kNoZeroPoint, lane);
      load_vector(to.column_sum, gemm.column_sum, channel, kNoColumnSum, lane);
    }
    const void* const bias = cta.schedule.bias(origin);
    if (bias && gemm.bias_type != Float::kFP32) {
      load_16_bit_bias(to.bias, gemm, bias, channel, lane);
    } else {
      load_vector(to.bias, {static_cast<const float*>(bias), gemm.bias.stride}, channel, kNoBias,
                  lane);
    }
    if (lane == 0) to.origin = origin;
    Barrier& full = header.vectors_full[tile % (C::kConsumers * C::kVectorSets)];
    full.arrive_after_copies();
    full.arrive();
    ++tile;
  });
  wait_for_copies();
}

}  // namespace qgemm::tiled
