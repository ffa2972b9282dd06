// Promotion, for a mainloop that sums FP8 in the tensor cores. Those cut each product off 13 bits
// below the accumulator, so a long sum of one sign comes out low. Between runs of K, most of each
// sum therefore moves from its accumulator to a high part.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "gemm/cta.cuh"
#include "sm90/wgmma.cuh"

namespace qgemm {

// All of the sum moves, and the next run overwrites the accumulator.
template <int kCount>
class FloatHighPart {
 public:
  static constexpr bool kLeavesRemainder = false;

  // After a plain move, ptxas would give each loop other accumulators, and serialise the wgmmas.
  __device__ __forceinline__ explicit FloatHighPart(float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) high_[i] = acc[i] + 0.0f;
  }

  __device__ __forceinline__ void absorb(float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) high_[i] += acc[i];
  }

  __device__ __forceinline__ void add_to(float (&acc)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] += high_[i];
  }

 private:
  float high_[kCount];
};

// In half the registers: the sum rounded to bfloat16 moves, and what that leaves stays in the
// accumulator, so nothing is lost. Only E5M2 operands can make a sum infinite.
template <int kCount, bool kMayBeInfinite>
class PackedHighPart {
 public:
  static constexpr bool kLeavesRemainder = true;

  __device__ __forceinline__ explicit PackedHighPart(float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) take(acc, i);
  }

  __device__ __forceinline__ void absorb(float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      acc[i] += high(i), acc[i + 1] += high(i + 1);
      take(acc, i);
    }
  }

  __device__ __forceinline__ void add_to(float (&acc)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] += high(i);
  }

 private:
  // Volatile, or the compiler would keep the floats from one promotion to the next.
  __device__ __forceinline__ float high(int i) const {
    uint32_t bits;
    if (i % 2) {
      asm volatile("and.b32 %0, %1, 0xFFFF0000;" : "=r"(bits) : "r"(pairs_[i / 2]));
    } else {
      asm volatile("shl.b32 %0, %1, 16;" : "=r"(bits) : "r"(pairs_[i / 2]));
    }
    return __uint_as_float(bits);
  }

  __device__ __forceinline__ void take(float (&acc)[kCount], int first) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(acc[first], acc[first + 1]);
    pairs_[first / 2] = reinterpret_cast<const uint32_t&>(pair);
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      const float moved = high(i);
      acc[i] -= kMayBeInfinite && isinf(moved) ? 0.0f : moved;
    }
  }

  uint32_t pairs_[kCount / 2];
};

// Walks along K by `run(steps, add, last, beside)`, which returns once its sums are in `acc`, and
// calls `beside(step, steps left)` while the tensor cores are busy.
template <class C, class Accumulator, int kCount, class Meanwhile, class Run>
__device__ __forceinline__ void in_promoted_runs(const Cta<C>& cta, Accumulator (&acc)[kCount],
                                                 Meanwhile meanwhile, Run run) {
  if constexpr (!C::kHasHighPart) {
    run(cta.steps, false, true, meanwhile);
  } else {
    // Each warpgroup's first run is shorter than the one's before, so that the others multiply
    // while it promotes. The tile before has left by then, and the high part takes its registers.
    const auto [interval, stagger] = cta.params.promotion;
    const int first = cta.steps <= interval ? cta.steps : interval - stagger * cta.warpgroup();
    int left = cta.steps - first;
    run(first, false, left == 0, meanwhile);
    if (left == 0) return;
    using HighPart = std::conditional_t<C::kPacksHighPart,
                                        PackedHighPart<kCount, C::kOperands != Operands::kE4M3>,
                                        FloatHighPart<kCount>>;
    HighPart high(acc);
#pragma unroll 1
    for (;; high.absorb(acc)) {
      const int steps = min(left, interval);
      left -= steps;
      pin_registers(acc);
      run(steps, high.kLeavesRemainder, left == 0, [](int, int) {});
      if (left == 0) break;
    }
    high.add_to(acc);
  }
}

}  // namespace qgemm
