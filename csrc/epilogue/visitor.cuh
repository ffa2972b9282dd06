// Applies epilogue/arithmetic.h to a thread's accumulators, in its registers.
#pragma once

#include "epilogue/arithmetic.h"
#include "gemm/cta.cuh"

namespace qgemm::tiled {

template <class C>
__device__ __forceinline__ Position position_of(int row, int column) {
  return C::kSwapped ? Position{column, row} : Position{row, column};
}

// Where the thread's first sum lies in the tile.
template <class C>
__device__ __forceinline__ Position first_accumulator(const Cta<C>& cta) {
  return position_of<C>(cta.strip_row(0) + cta.lane / 4, cta.lane % 4 * 2);
}

// How far sum `i` lies from the first. It is a constant wherever `i` is.
template <class C>
__device__ __forceinline__ Position offset_of_accumulator(int i) {
  const int mma_tile = i / (C::kWidth / 2), within = i % (C::kWidth / 2);
  return position_of<C>(mma_tile * kMmaRows + within / 2 % 2 * 8, within / 4 * 8 + within % 2);
}

template <class C>
__device__ __forceinline__ void remove_zero_points(
    const Cta<C>& cta, const Vectors<C>& vectors,
    typename C::Accumulator (&acc)[C::kAccumulators]) {
  if constexpr (C::kInteger && C::kZeroPoints) {
    if (!cta.params.gemm.column_sum.data) return;
    const Position first = first_accumulator(cta);
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) {
      const Position at = offset_of_accumulator<C>(i);
      acc[i] = remove_zero_point(acc[i], (vectors.zero_point + first.token)[at.token],
                                 (vectors.column_sum + first.channel)[at.channel]);
    }
  }
}

template <class C>
__device__ __forceinline__ float dequantize_accumulator(
    const Cta<C>& cta, const Vectors<C>& vectors,
    const typename C::Accumulator (&acc)[C::kAccumulators], int i) {
  const Position first = first_accumulator(cta), at = offset_of_accumulator<C>(i);
  return dequantize(C::kInteger ? float(int32_t(acc[i])) : float(acc[i]),
                    (vectors.token_scale + first.token)[at.token],
                    (vectors.channel_scale + first.channel)[at.channel],
                    (vectors.bias + first.channel)[at.channel]);
}

// silu(gate) * up, for eight 16-bit values of each.
template <class Pair>
__device__ __forceinline__ uint4 gate_unit(uint4 gates, uint4 ups) {
  const auto two = [](uint32_t gate_bits, uint32_t up_bits) {
    const Pair gate = reinterpret_cast<Pair&>(gate_bits), up = reinterpret_cast<Pair&>(up_bits);
    const Pair result(activate<Activation::kSilu>(gate.x) * float(up.x),
                      activate<Activation::kSilu>(gate.y) * float(up.y));
    return reinterpret_cast<const uint32_t&>(result);
  };
  return {two(gates.x, ups.x), two(gates.y, ups.y), two(gates.z, ups.z), two(gates.w, ups.w)};
}

template <Activation kKind, int kCount>
__device__ __forceinline__ void activate_each(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) value = activate<kKind>(value);
}

// Registers cannot be indexed in a loop, and a copy of erf for each would triple the kernel. So
// the loop activates the first few values and rotates them to the back.
template <int kCount>
__device__ __forceinline__ void activate_values(Activation kind, float (&values)[kCount]) {
  if (kind == Activation::kNone) return;
  if (kind == Activation::kRelu) return activate_each<Activation::kRelu>(values);
  constexpr int kBatch = kCount % 8 == 0 ? 8 : 4;
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[i];
    if (kind == Activation::kGelu) {
      activate_each<Activation::kGelu>(batch);
    } else if (kind == Activation::kGeluTanh) {
      activate_each<Activation::kGeluTanh>(batch);
    } else {
      activate_each<Activation::kSilu>(batch);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i + kBatch < kCount ? values[i + kBatch] : batch[i + kBatch - kCount];
    }
  }
}

}  // namespace qgemm::tiled
