// The three warps that feed a block: operands, block scales and the epilogue's vectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/dependent.cuh"
#include "kernels/dense/block.cuh"

namespace qgemm::dense {

// Calls `load(origin)` for each of the block's tiles, once the kernel before has finished. The
// divisions that find the first tile come before that wait, where they cost nothing.
template <class C, class Load>
__device__ __forceinline__ void for_each_tile(const Block<C>& block, Load load) {
  int patch = block.first_patch();
  Position origin = block.origin_of(patch);
  asm volatile("" : "+r"(origin.token), "+r"(origin.channel));
  wait_for_predecessor();
  while (true) {
    load(origin);
    patch = block.next_patch(patch);
    if (!block.exists(patch)) return;
    origin = block.origin_of(patch);
  }
}

// One thread.
template <class C>
__device__ __forceinline__ void load_operands(const Block<C>& block) {
  using Hint = cute::TMA::CacheHintSm90;
  const Params& params = block.params;
  Header<C>& header = block.header();
  const dim3 cluster = block.cluster, place = block.place;

  uint16_t same_tokens = 0, same_weights = 0;
  for (int y = 0; y < cluster.y; ++y) same_tokens |= 1 << block.rank(place.x, y, place.z);
  for (int x = 0; x < cluster.x; ++x) same_weights |= 1 << block.rank(x, place.y, place.z);
  const int token_row = place.y * params.token_share, weight_row = place.x * params.weight_share;
  const Hint weight_hint = params.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  const Hint token_hint = params.knobs & 8 ? Hint::EVICT_LAST : Hint::EVICT_NORMAL;

  const auto load = [](const CUtensorMap& map, Barrier& full, uint16_t blocks, Hint hint,
                       uint8_t* to, int k, int row) {
    if (blocks & (blocks - 1)) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, &full.state, blocks, uint64_t(hint), to, k, row);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(&map, &full.state, uint64_t(hint), to, k, row);
    }
  };

  Cursor cursor{0, 1};
  for_each_tile(block, [&](Position origin) {
#pragma unroll 1
    for (int step = 0; step < block.steps; ++step, cursor.advance(params.stages)) {
      const int k = (block.first_step + step) * kStep;
      Barrier& full = header.full[cursor.stage];
      header.empty[cursor.stage].wait(cursor.parity);
      full.arrive_and_expect(C::kStageBytes);
      load(params.weights, full, same_weights, weight_hint,
           block.weight_tile(cursor.stage) + weight_row * kStep, k, origin.channel + weight_row);
      load(params.tokens, full, same_tokens, token_hint,
           block.token_tile(cursor.stage) + token_row * kStep, k, origin.token + token_row);
    }
  });

  // The block must outlive its partners' last arrivals on its barriers.
  if (block.partners() == 1) return;
  for (int i = 0; i < params.stages; ++i, cursor.advance(params.stages)) {
    header.empty[cursor.stage].wait(cursor.parity);
  }
}

// Calls `visit(i)` for each i below kCount, spread over a warp.
template <int kCount, class Visit>
__device__ __forceinline__ void spread(int lane, Visit visit) {
#pragma unroll
  for (int first = 0; first < kCount; first += 32) {
    if (first + 32 <= kCount || first + lane < kCount) visit(first + lane);
  }
}

// Word by word, since TMA would fix the scales' layout and alignment. Rows past the matrix's edge
// repeat its last scale; their results are never written.
template <class C>
__device__ __forceinline__ void load_block_scales(const Block<C>& block) {
  const Gemm& gemm = block.params.gemm;
  Header<C>& header = block.header();
  Cursor cursor{0, 1};
  for_each_tile(block, [&](Position origin) {
    const BlockScales &tokens = gemm.token_blocks, &channels = gemm.channel_blocks;
    const int run_block = min(origin.channel + block.lane * C::kRunLength, gemm.n - 1) / kScaleBlock;
    const float* run_scale =
        channels.data + run_block * channels.stride + block.first_step * channels.k_stride;
    const float* token_scales = tokens.data + block.first_step * tokens.k_stride;
#pragma unroll 1
    for (int step = 0; step < block.steps; ++step, cursor.advance(block.params.stages)) {
      float* const to = block.step_scales(cursor.stage);
      header.empty[cursor.stage].wait(cursor.parity);
      if (block.lane < C::kRuns) copy_word(to + C::kTokens + block.lane, run_scale);
      spread<C::kTokens>(block.lane, [&](int i) {
        copy_word(to + i, token_scales + min(origin.token + i, gemm.m - 1) * tokens.stride);
      });
      header.full[cursor.stage].arrive_after_copies();
      run_scale += channels.k_stride, token_scales += tokens.k_stride;
    }
  });
  wait_for_copies();
}

template <int kCount, class T>
__device__ __forceinline__ void load_vector(T (&to)[kCount], Vector<T> from, int first, int size,
                                            T absent, int lane) {
#pragma unroll 1
  for (int i = lane; i < kCount; i += 32) {
    if (from.data) {
      copy_word(to + i, from.data + min(first + i, size - 1) * from.stride);
    } else {
      to[i] = absent;
    }
  }
}

// All of a lane's loads are in flight before the first is widened.
template <int kCount>
__device__ __forceinline__ void load_16_bit_bias(float (&to)[kCount], const Gemm& gemm, int first,
                                                 int lane) {
  uint16_t bits[divide_up(kCount, 32)];
  const auto* from = static_cast<const uint16_t*>(gemm.bias.data);
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    bits[i / 32] = from[min(first + i + lane, gemm.n - 1) * gemm.bias.stride];
  }
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    if (i + lane >= kCount) break;
    to[i + lane] = gemm.bias_type == Float::kBF16 ? float(__ushort_as_bfloat16(bits[i / 32]))
                                                  : float(__ushort_as_half(bits[i / 32]));
  }
}

// Strides, absent inputs and the bias's type all end here, so the epilogue has one form.
template <class C>
__device__ __forceinline__ void load_vectors(const Block<C>& block) {
  const Gemm& gemm = block.params.gemm;
  Header<C>& header = block.header();
  Vectors<C>& to = header.vectors;
  const int lane = block.lane;
  int parity = 1;
  for_each_tile(block, [&](Position origin) {
    header.vectors_empty.wait(parity);
    parity ^= 1;
    load_vector(to.token_scale, gemm.token_scale, origin.token, gemm.m, kNoScale, lane);
    load_vector(to.channel_scale, gemm.channel_scale, origin.channel, gemm.n, kNoScale, lane);
    if (C::kInteger && gemm.column_sum.data) {
      load_vector(to.zero_point, gemm.zero_point, origin.token, gemm.m, kNoZeroPoint, lane);
      load_vector(to.column_sum, gemm.column_sum, origin.channel, gemm.n, kNoColumnSum, lane);
    }
    if (gemm.bias.data && gemm.bias_type != Float::kFP32) {
      load_16_bit_bias(to.bias, gemm, origin.channel, lane);
    } else {
      const Vector<float> bias{static_cast<const float*>(gemm.bias.data), gemm.bias.stride};
      load_vector(to.bias, bias, origin.channel, gemm.n, kNoBias, lane);
    }
    if (lane == 0) to.origin = origin;
    wait_for_copies();
    header.vectors_full.arrive();
  });
}

}  // namespace qgemm::dense
