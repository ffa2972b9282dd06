// A grouped tile uses the narrowest wgmma that covers its tokens. The width is part of the opcode,
// so each has a loop of its own.
#pragma once

#include "gemm/mainloop/stages.cuh"

namespace qgemm {

__device__ __forceinline__ uint32_t flip(uint32_t sum, uint32_t bits) { return sum ^ bits; }
__device__ __forceinline__ float flip(float sum, uint32_t bits) {
  return __uint_as_float(__float_as_uint(sum) ^ bits);
}

template <class C, int kColumns, class Accumulator, class Run>
__device__ __forceinline__ void run_narrowest(int tokens, Accumulator (&acc)[C::kAccumulators],
                                              Run run) {
  static_assert(C::kMmaTiles == 1);
  if constexpr (kColumns > C::kGranule) {
    if (tokens < kColumns) return run_narrowest<C, kColumns - C::kGranule>(tokens, acc, run);
  }
  // If loops of different widths share registers, even through moves, ptxas serialises every
  // wgmma. It cannot see that this exclusive or is a move.
  Accumulator own[kColumns / 2];
  run(own);
  const uint32_t zero = tokens - kColumns;
#pragma unroll
  for (int i = 0; i < C::kAccumulators; ++i) acc[i] = i < kColumns / 2 ? flip(own[i], zero) : 0;
}

// Fills `acc` by `run(accumulators)`, whose length gives the width.
template <class C, class Accumulator, class Run>
__device__ __forceinline__ void with_narrowest(const Cta<C>& cta, const StageConsumer<C>& stages,
                                               Accumulator (&acc)[C::kAccumulators], Run run) {
  if constexpr (C::kNarrows && C::kWidth > C::kGranule) {
    stages.wait_for_next();
    run_narrowest<C, C::kWidth>(warp_uniform(cta.scheduler.tokens_in(stages.next())), acc, run);
  } else {
    run(acc);
  }
}

}  // namespace qgemm
