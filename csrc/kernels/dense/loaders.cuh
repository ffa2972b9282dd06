// The three warps that feed a block: operands, block scales and the epilogue's vectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/common/dependent.cuh"
#include "kernels/dense/block.cuh"

namespace qgemm::dense {

template <class C, class Load>
__device__ __forceinline__ void for_each_tile(const Block<C>& block, Load load) {
  int patch = block.first_patch();
#pragma unroll 1
  do {
    load(block.origin_of(patch));
    patch = block.next_patch(patch);
  } while (block.exists(patch));
}

// A block's part in loading one operand's tile of kRows rows, which `sharers` blocks use. Every
// block loads something, since its partners' progress must depend on its own.
template <int kRows>
struct Share {
  const CUtensorMap* map;
  int row, smem_offset;
  int tile_bytes;  // from all the sharers together

  __device__ __forceinline__ Share(const Shares& shares, const OperandMaps& maps, int origin,
                                   int sharers, int place) {
    const int whole = min(max(shares.whole - origin / kRows * sharers, 0), sharers);
    map = place < whole ? &maps.whole : &maps.edge;
    row = min(origin + place * shares.rows, shares.last_row);
    smem_offset = place * shares.rows * kStep;
    tile_bytes = (whole * shares.rows + (sharers - whole) * shares.edge_rows) * kStep;
  }

  __device__ __forceinline__ void load(uint8_t* tile, int k, Barrier& full, int sharers,
                                       uint16_t blocks, cute::TMA::CacheHintSm90 hint) const {
    if (sharers > 1) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, &full.state, blocks, uint64_t(hint),
                                             tile + smem_offset, k, row);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(map, &full.state, uint64_t(hint), tile + smem_offset, k, row);
    }
  }
};

template <class C>
__device__ __forceinline__ void load_operands(const Block<C>& block) {
  using Hint = cute::TMA::CacheHintSm90;
  const Params& params = block.params;
  Header<C>& header = block.header();
  const dim3 cluster = block.cluster, place = block.place;
  const uint16_t same_tokens = params.same_tokens << block.rank(place.x, 0, place.z);
  const uint16_t same_weights = (1 << cluster.x) - 1 << block.rank(0, place.y, place.z);
  const Hint weight_hint = params.weights_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;

  Cursor cursor{0, 1};
  bool started = false;
  for_each_tile(block, [&](Position origin) {
    const Share<C::kTokens> tokens(params.token_shares, params.tokens, origin.token, cluster.y,
                                   place.y);
    const Share<C::kChannels> weights(params.weight_shares, params.weights, origin.channel,
                                      cluster.x, place.x);
#pragma unroll 1
    for (int step = 0; step < block.steps; ++step, cursor.advance(params.stages)) {
      // Anywhere before the loop, ptxas would put these waits ahead of all the arithmetic above.
      if (started) {
        header.empty[cursor.stage].wait(cursor.parity);
      } else {
        block.wait_for_barriers();
        wait_for_predecessor();
        started = true;
      }
      if (cute::elect_one_sync()) {
        const int k = (block.first_step + step) * kStep;
        Barrier& full = header.full[cursor.stage];
        full.arrive_and_expect(tokens.tile_bytes + weights.tile_bytes);
        weights.load(block.weight_tile(cursor.stage), k, full, cluster.x, same_weights,
                     weight_hint);
        tokens.load(block.token_tile(cursor.stage), k, full, cluster.y, same_tokens,
                    Hint::EVICT_NORMAL);
      }
    }
  });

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
// keeps to one step of a batch, so that a copy touches few cache lines in either layout. Past the
// matrix's edge the last scales repeat, for results that are never written.
template <class C>
__device__ __forceinline__ void load_block_scales(const Block<C>& block) {
  constexpr int kLanesAStep = 32 / C::kBatchSteps;
  const Gemm& gemm = block.params.gemm;
  const BlockScales &tokens = gemm.token_blocks, &channels = gemm.channel_blocks;
  Header<C>& header = block.header();
  const int my_step = block.lane % C::kBatchSteps, my_turn = block.lane / C::kBatchSteps;

  const auto copy_batch = [&](float* to, Position origin, int step) {
    const float* const run_scales = channels.data + step * channels.k_stride;
    const float* const token_scales = tokens.data + step * tokens.k_stride;
    for (int run = my_turn; run < C::kRuns; run += kLanesAStep) {
      const int channel = min(origin.channel + run * C::kRunLength, gemm.n - 1);
      copy_word(to + C::kTokens + run, run_scales + channel / kScaleBlock * channels.stride);
    }
    if (block.params.scales_in_quads) {
#pragma unroll 4
      for (int i = 4 * my_turn; i < C::kTokens; i += 4 * kLanesAStep) {
        const int token = min(origin.token + i, (gemm.m - 1) & ~3);
        copy_words(to + i, token_scales + token, min(4, gemm.m - token));
      }
    } else {
#pragma unroll 4
      for (int i = my_turn; i < C::kTokens; i += kLanesAStep) {
        copy_word(to + i, token_scales + min(origin.token + i, gemm.m - 1) * tokens.stride);
      }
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
  for_each_tile(block, [&](Position origin) {
#pragma unroll 1
    for (int first = 0; first < block.steps; first += C::kBatchSteps, cursor.advance(2)) {
      header.scales_empty[cursor.stage].wait(cursor.parity);
      if (!started) wait_for_predecessor(), started = true;
      if (!tokens.data) {
        header.scales_full[cursor.stage].arrive();
        continue;
      }
      const int step = block.first_step + min(first + my_step, block.steps - 1);
      copy_batch(header.scales[cursor.stage] + my_step * C::kStepScales, origin, step);
      header.scales_full[cursor.stage].arrive_after_copies();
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
  int tile = 0;
  for_each_tile(block, [&](Position origin) {
    wait_for_predecessor();
    header.vectors_empty.wait(tile & 1 ^ 1);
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
    __syncwarp();
    if (lane == 0) header.vectors_full[tile % C::kTeams].arrive();
    ++tile;
  });
}

}  // namespace qgemm::dense
