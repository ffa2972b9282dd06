// The warps that feed a block its block scales and its epilogue's vectors. Each family loads its
// own operands.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/dependent.cuh"
#include "kernels/tiled/block.cuh"

namespace qgemm::tiled {

// The block has at least one.
template <class C, class Load>
__device__ __forceinline__ void for_each_tile(const Block<C>& block, Load load) {
  int patch = block.first_patch();
#pragma unroll 1
  do {
    load(block.schedule.origin_of(block, patch));
    patch = block.next_patch(patch);
  } while (block.exists(patch));
}

// Calls `use` with `value` as a type.
template <class Use>
__device__ __forceinline__ void with_constant(bool value, Use use) {
  value ? use(std::true_type{}) : use(std::false_type{});
}

// One box of a matrix, for this block alone, or for all of `blocks` if kShared.
template <bool kShared>
__device__ __forceinline__ void load_box(const CUtensorMap* map, void* to, int column, int row,
                                         Barrier& full, uint16_t blocks,
                                         cute::TMA::CacheHintSm90 hint) {
  if constexpr (kShared) {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, &full.state, blocks, uint64_t(hint), to, column,
                                           row);
  } else {
    cute::SM90_TMA_LOAD_2D::copy(map, &full.state, uint64_t(hint), to, column, row);
  }
}

// One lane calls `load(stage, k, full)` for each step of a tile. Beside a running wgmma this loop
// is slow enough to starve small tiles, and it takes cycles from promotion, so `load` must not
// branch.
template <class C, class Load>
__device__ __forceinline__ void fill_stages(const Block<C>& block, Cursor& cursor, int bytes,
                                            Load load) {
  Header<C>& header = block.header();
  const int end = (block.first_step + block.steps) * C::kStepK;
  int k = block.first_step * C::kStepK;
#pragma unroll 1
  do {
    header.empty[cursor.stage].wait(cursor.parity);
    if (cute::elect_one_sync()) {
      header.full[cursor.stage].arrive_and_expect(bytes);
      load(cursor.stage, k, header.full[cursor.stage]);
    }
    cursor.advance(block.params.stages);
  } while ((k += C::kStepK) != end);
}

// What the operands' warp does after its last load.
template <class C>
__device__ __forceinline__ void close_stages(const Block<C>& block, Cursor cursor) {
  const auto& params = block.params;
  Header<C>& header = block.header();
  if constexpr (C::kPromoted) {  // its consumers wait for each stage a step early
    header.empty[cursor.stage].wait(cursor.parity);
    if (cute::elect_one_sync()) header.full[cursor.stage].arrive();
  }

  // The block must outlive its partners' last arrivals on its barriers.
  if (block.partners() == 1) return;
#pragma unroll 1
  for (int i = 0; i < params.stages; ++i, cursor.advance(params.stages)) {
    header.empty[cursor.stage].wait(cursor.parity);
  }
}

// Without TMA, which would fix the scales' layout and alignment; and in batches, since each time
// that 32 lanes arrive on a barrier the tensor cores lose shared memory for 100 cycles. A lane
// keeps to one step of a batch, so that a copy touches few cache lines in either layout. Every
// instruction here delays promotion, so places past an edge keep stale scales, for results that are
// never written.
template <class C>
__device__ __forceinline__ void load_block_scales(const Block<C>& block) {
  constexpr int kLanesAStep = 32 / C::kBatchSteps;
  const Gemm& gemm = block.params.gemm;
  const BlockScales &tokens = gemm.token_blocks, &channels = gemm.channel_blocks;
  Header<C>& header = block.header();
  const int my_step = block.lane % C::kBatchSteps, my_turn = block.lane / C::kBatchSteps;
  const bool quads = block.schedule.scales_in_quads();
  const int my_token = quads ? 4 * my_turn : my_turn;

  const auto copy_tokens = [&](float* to, const float* from, int count) {
    if (quads) {
#pragma unroll
      for (int i = 0; i < C::kTokens; i += 4 * kLanesAStep) {
        if (i < count) copy_words(to + i, from + i);
      }
      return;
    }
    const int64_t stride = kLanesAStep * tokens.stride;
#pragma unroll
    for (int i = 0; i < C::kTokens; i += kLanesAStep, from += stride) {
      if (i < count) copy_word(to + i, from);
    }
  };

  if (!tokens.data) {  // fast_accum=False, with no block scales
#pragma unroll 1
    for (int i = block.lane; i < C::kBatchScales; i += 32) {
      header.scales[0][i] = header.scales[1][i] = kNoScale;
    }
  }
  Cursor cursor{0, 1};
  bool started = false;
  for_each_tile(block, [&](typename C::Origin origin) {
    const int count = min(block.schedule.token_end(origin) - origin.token, C::kTokens) - my_token;
    const int64_t step = block.first_step + my_step;
    const float* token_scales =
        tokens.data + step * tokens.k_stride + (origin.token + my_token) * tokens.stride;
    const float* run_scales = block.schedule.channel_blocks(origin) + step * channels.k_stride;
#pragma unroll 1
    for (int left = block.steps; left > 0; left -= C::kBatchSteps, cursor.advance(2)) {
      header.scales_empty[cursor.stage].wait(cursor.parity);
      if (!started) wait_for_predecessor(), started = true;
      if (!tokens.data) {
        header.scales_full[cursor.stage].arrive();
        continue;
      }
      if (my_step < left) {
        float* const to = header.scales[cursor.stage] + my_step * C::kStepScales;
#pragma unroll
        for (int first = 0; first < C::kRuns; first += kLanesAStep) {
          const unsigned run = first + my_turn, channel = origin.channel + run * C::kRunLength;
          if (run >= C::kRuns || channel >= gemm.n) continue;
          copy_word(to + C::kTokens + run, run_scales + channel / kScaleBlock * channels.stride);
        }
        copy_tokens(to + my_token, token_scales, count);
      }
      header.scales_full[cursor.stage].arrive_after_copies();
      token_scales += C::kBatchSteps * tokens.k_stride;
      run_scales += C::kBatchSteps * channels.k_stride;
    }
  });
  header.scales_empty[cursor.stage].wait(cursor.parity);  // consumers wait for one batch more
  header.scales_full[cursor.stage].arrive();
  wait_for_copies();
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

// With one set of vectors the warp waits for its copies, and one lane arrives. With more it goes on
// to the next tile, so each lane's copies arrive as well.
template <class C>
constexpr int kVectorArrivals = C::kVectorSets == 1 ? 1 : 33;

// Strides, absent inputs and the bias's type all end here, so the epilogue has one form.
template <class C>
__device__ __forceinline__ void load_vectors(const Block<C>& block) {
  const Gemm& gemm = block.params.gemm;
  Header<C>& header = block.header();
  const int lane = block.lane;
  unsigned tile = 0;
  for_each_tile(block, [&](typename C::Origin origin) {
    const int set = tile % C::kVectorSets;
    Vectors<C>& to = header.vectors[set];
    const auto token = [&](int i) { return min(origin.token + i, gemm.m - 1); };
    const auto channel = [&](int i) { return block.weight_row(origin.channel + i); };
    wait_for_predecessor();
    header.vectors_empty[set].wait(tile / C::kVectorSets & 1 ^ 1);
    load_vector(to.token_scale, gemm.token_scale, token, kNoScale, lane);
    load_vector(to.channel_scale, {block.schedule.channel_scale(origin), gemm.channel_scale.stride},
                channel, kNoScale, lane);
    if (C::kInteger && C::kZeroPoints && gemm.column_sum.data) {
      load_vector(to.zero_point, gemm.zero_point, token, kNoZeroPoint, lane);
      load_vector(to.column_sum, gemm.column_sum, channel, kNoColumnSum, lane);
    }
    const void* const bias = block.schedule.bias(origin);
    if (bias && gemm.bias_type != Float::kFP32) {
      load_16_bit_bias(to.bias, gemm, bias, channel, lane);
    } else {
      load_vector(to.bias, {static_cast<const float*>(bias), gemm.bias.stride}, channel, kNoBias,
                  lane);
    }
    if (lane == 0) to.origin = origin;
    Barrier& full = header.vectors_full[tile % (C::kTeams * C::kVectorSets)];
    C::kVectorSets == 1 ? wait_for_copies() : full.arrive_after_copies();
    __syncwarp();
    if (lane == 0) full.arrive();
    ++tile;
  });
  if (C::kVectorSets > 1) wait_for_copies();
}

}  // namespace qgemm::tiled
