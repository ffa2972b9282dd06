// The grouped GEMM. One descriptor spans all tokens, so groups need no padding, and a tile's
// load may run on into the next group, whose results it does not write. CTAs of a cluster differ
// in channels, and share their tokens. kernel.cuh has the roles; spare warps gather tokens that lie
// apart, or else clear the rows that lie in no group.
#pragma once

#include "gemm/kernel.cuh"
#include "gemm/scheduler/grouped.cuh"

namespace qgemm::grouped {

template <class C>
__device__ __forceinline__ void load_operands(const Cta<C>& cta) {
  using Hint = cute::TMA::CacheHintSm90;
  const Params& params = cta.params;
  Header<C>& header = cta.header();
  const bool shared = cta.cluster.y > 1;

  Cursor cursor{0, 1};
  for_each_tile(cta, [&](Schedule::Origin origin) {
    const int granules = divide_up<unsigned>(origin.token_end - origin.token, C::kGranule);
    const int tokens = granules * C::kGranule, offset = cta.place.y * tokens / 2;
    const CUtensorMap* const map = &params.tokens[granules - 1];
    const bool read_once = cta.schedule.rows_in(origin.group) <= C::kTokens;
    const auto weight_hint = uint64_t(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const auto token_hint = uint64_t(Hint::EVICT_NORMAL);
#pragma unroll 1
    for (int k = 0; k < cta.steps * kStep; k += kStep, cursor.advance(params.stages)) {
      header.empty[cursor.stage].wait(cursor.parity);
      if (cute::elect_one_sync()) {
        Barrier& full = header.full[cursor.stage];
        if (C::kNarrows && k == 0) cta.schedule.tokens_in(cursor.stage) = tokens;
        full.arrive_and_expect(((params.sources ? 0 : tokens) + C::kChannels) * kStep);
        uint8_t* const weights = cta.weight_tile(cursor.stage);
        if (cta.gated()) {
          cute::SM90_TMA_LOAD_5D::copy(&params.weights, &full.state, weight_hint, weights, k, 0, 0,
                                       origin.channel / (2 * kZippedRows), origin.group);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&params.weights, &full.state, weight_hint, weights, k,
                                       origin.channel, origin.group);
        }
        if (params.sources) continue;
        uint8_t* const to = cta.token_tile(cursor.stage) + offset * kStep;
        if (shared) {
          cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, &full.state, 0b11, token_hint, to, k,
                                                 origin.token + offset);
        } else {
          cute::SM90_TMA_LOAD_2D::copy(map, &full.state, token_hint, to, k, origin.token);
        }
      }
    }
  });
  close_stages(cta, cursor);
}

// TMA cannot gather. Eight lanes copy eight rows in turn, to where TMA's swizzle would put them.
template <class C>
__device__ __forceinline__ void gather_tokens(const Cta<C>& cta) {
  constexpr int kUnit = 16, kLanes = kStep / kUnit, kBatchRows = 32 * gathering_warps(C::kPromoted);
  constexpr int kBatches = divide_up(C::kTokens, kBatchRows);
  const Params& params = cta.params;
  Header<C>& header = cta.header();
  const int thread = 32 * (kSpareLoader - cta.warp) + cta.lane;
  const int my_row = thread / kLanes * kLanes, my_unit = thread % kLanes;

  Cursor cursor{0, 1};
  for_each_tile(cta, [&](Schedule::Origin origin) {
    const int tokens = origin.token_end - origin.token;
    uint32_t sources[kBatches];
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      sources[i] = params.sources[origin.token + min(kBatchRows * i + thread, tokens - 1)];
    }
    const uint8_t* from = static_cast<const uint8_t*>(params.gemm.a.data) + my_unit * kUnit;
#pragma unroll 1
    for (int step = 0; step < cta.steps; ++step, from += kStep, cursor.advance(params.stages)) {
      uint32_t to = shared_address(cta.token_tile(cursor.stage)) + my_row * kStep + my_unit * kUnit;
      header.empty[cursor.stage].wait(cursor.parity);
      // Unrolled, this would spill. So `sources` goes round instead.
#pragma unroll 1
      for (int first = 0; first < C::kTokens; first += kBatchRows, to += kBatchRows * kStep) {
        const uint32_t own = sources[0];
#pragma unroll
        for (int i = 0; i < kBatches; ++i) sources[i] = i + 1 < kBatches ? sources[i + 1] : own;
        if (first >= tokens) continue;
#pragma unroll
        for (int row = 0; row < kLanes; ++row) {
          const uint64_t source = __shfl_sync(~0u, own, row, kLanes);
          stream_words(first + my_row < tokens, (to ^ row * kUnit) + row * kStep,
                       from + source * uint32_t(params.gemm.a.pitch));
        }
      }
      header.full[cursor.stage].arrive_after_copies();
    }
  });
  if constexpr (C::kPromoted) {  // as in close_stages
    header.empty[cursor.stage].wait(cursor.parity);
    header.full[cursor.stage].arrive();
  }
  wait_for_copies();
}

template <class Unit>
__device__ __forceinline__ void clear_rows(const Gemm& gemm, int first) {
  const int64_t size = gemm.output == Float::kFP32 ? 4 : 2;
  const int64_t units = gemm.n * size / sizeof(Unit);
#pragma unroll 1
  for (int row = first + blockIdx.x * gridDim.y + blockIdx.y; row < gemm.m;
       row += gridDim.x * gridDim.y) {
    char* const bytes = static_cast<char*>(gemm.out.data) + row * gemm.out.pitch * size;
#pragma unroll 2
    for (int64_t i = threadIdx.x % 32; i < units; i += 32) reinterpret_cast<Unit*>(bytes)[i] = {};
  }
}

template <int kIndex, class C = Config<kIndex, Schedule>>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    grouped_gemm(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&params.weights);
#pragma unroll
    for (int i = 0; i < C::kTokens / C::kGranule; ++i) {
      cute::prefetch_tma_descriptor(&params.tokens[i]);
    }
  }
  Cta<C> cta{params, shared_memory()};
  make_barriers(cta);
  wait_for_predecessor();
  cta.schedule.make_table(cta);
  const bool has_work = cta.exists(cta.first_tile());

  if (cta.warp >= 0) {
    borrow_registers<C>();
    if (has_work) consume(cta);
    return;
  }
  lend_registers<C>();
  if (cta.warp == kSpareLoader && params.clears_rest) {
    const int first = cta.schedule.last_end();
    params.aligned_output ? clear_rows<uint4>(params.gemm, first)
                          : clear_rows<uint16_t>(params.gemm, first);
  }
  if (!has_work) return;
  if (cta.warp == kOperandLoader) load_operands(cta);
  if (cta.warp > kSpareLoader - gathering_warps(C::kPromoted) && params.sources) gather_tokens(cta);
  if (cta.warp == kVectorLoader) load_vectors(cta);
  if constexpr (C::kPromoted) {
    if (cta.warp == kScaleLoader) load_block_scales(cta);
  }
}

}  // namespace qgemm::grouped
