// Promotion, for a mainloop that sums FP8 in the tensor cores. Those cut each product off 13 bits
// below the accumulator, so a long sum of one sign comes out low. Between runs of K, most of each
// sum therefore moves from its accumulator to a high part.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdint>

#include "gemm/cta.cuh"
#include "sm90/wgmma.cuh"

namespace qgemm {

// The first kFloats sums move whole. The others are packed in half the registers: a sum rounded to
// bfloat16 moves, and what that leaves stays in the accumulator, so nothing is lost. Only E5M2
// operands can make a sum infinite.
template <int kCount, int kFloats, bool kMayBeInfinite>
class HighPart {
 public:
  static constexpr bool kLeavesRemainder = kFloats < kCount;  // if not, the next run overwrites

  // After a plain move, ptxas would give each loop other accumulators, and serialise the wgmmas.
  __device__ __forceinline__ explicit HighPart(float (&acc)[kCount]) {
    take([&](int i) { return i < kFloats ? acc[i] + 0.0f : acc[i]; }, acc);
  }

  __device__ __forceinline__ void absorb(float (&acc)[kCount]) {
    take([&](int i) { return plus_high(acc[i], i); }, acc);
  }

  __device__ __forceinline__ void add_to(float (&acc)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] += high(i);
  }

 private:
  static __device__ constexpr int word_of(int i) { return i < kFloats ? i : (kFloats + i) / 2; }

  // Volatile, or the compiler would keep the floats from one promotion to the next.
  __device__ __forceinline__ float high(int i) const {
    uint32_t bits = words_[word_of(i)];
    if (i >= kFloats && i % 2) {
      asm volatile("and.b32 %0, %0, 0xFFFF0000;" : "+r"(bits));
    } else if (i >= kFloats) {
      asm volatile("shl.b32 %0, %0, 16;" : "+r"(bits));
    }
    return __uint_as_float(bits);
  }

  // If the compiler shared this sum with `add_to`, it would take the place of an accumulator.
  __device__ __forceinline__ float plus_high(float low, int i) const {
    float sum = high(i);
    if (i >= kFloats || !kLeavesRemainder) return sum + low;
    asm volatile("fma.rn.f32 %0, %1, 0f3F800000, %0;" : "+f"(sum) : "f"(low));
    return sum;
  }

  template <class Sum>
  __device__ __forceinline__ void take(Sum sum, float (&acc)[kCount]) {
#pragma unroll
    for (int first = 0; first < kCount; first += 2) {
      const float sums[2] = {sum(first), sum(first + 1)};
      if (first >= kFloats) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(sums[0], sums[1]);
        words_[word_of(first)] = reinterpret_cast<const uint32_t&>(pair);
      }
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
        if (i < kFloats) {
          words_[i] = __float_as_uint(sums[i % 2]);
          if (kLeavesRemainder) acc[i] = 0;
        } else {
          const float moved = high(i);
          acc[i] = sums[i % 2] - (kMayBeInfinite && isinf(moved) ? 0.0f : moved);
        }
      }
    }
  }

  uint32_t words_[(kCount + kFloats) / 2];
};

// How many of kCount sums have room for a float32 high part.
template <class C, int kCount>
constexpr int kFloatsBeside = std::clamp(2 * C::kSumRegisters - 3 * kCount, 0, kCount);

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
    HighPart<kCount, kFloatsBeside<C, kCount>, C::kOperands != Operands::kE4M3> high(acc);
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
