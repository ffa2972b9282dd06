// Applies epilogue/arithmetic.h to a thread's sums, in its registers.
#pragma once

#include "epilogue/arithmetic.h"
#include "kernels/dense/block.cuh"

namespace qgemm::dense {

template <class C>
__device__ __forceinline__ Position position_of(int row, int column) {
  return C::kSwapped ? Position{column, row} : Position{row, column};
}

// Where the thread's first sum lies in the tile.
template <class C>
__device__ __forceinline__ Position first_sum(const Block<C>& block) {
  return position_of<C>(block.strip_row(0) + block.lane / 4, block.lane % 4 * 2);
}

// Calls `visit(i, offset)` for each of a thread's sums, with its constant distance from the first.
template <class C, class Visit>
__device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < C::kSums; ++i) {
    const int slab = i / (C::kWidth / 2), within = i % (C::kWidth / 2);
    visit(i, position_of<C>(slab * kSlabRows + within / 2 % 2 * 8, within / 4 * 8 + within % 2));
  }
}

template <class C>
__device__ __forceinline__ void dequantize_sums(const Block<C>& block,
                                                typename C::Sum (&sums)[C::kSums],
                                                float (&values)[C::kSums]) {
  const Vectors<C>& vectors = block.header().vectors;
  const Position first = first_sum(block);
  const auto per_token = [&](const auto& vector, Position at) { return (vector + first.token)[at.token]; };
  const auto per_channel = [&](const auto& vector, Position at) { return (vector + first.channel)[at.channel]; };
  if constexpr (C::kInteger) {
    if (block.params.gemm.column_sum.data) {
      for_each_sum<C>([&](int i, Position at) {
        sums[i] = remove_zero_point(sums[i], per_token(vectors.zero_point, at), per_channel(vectors.column_sum, at));
      });
    }
  }
  for_each_sum<C>([&](int i, Position at) {
    const float sum = C::kInteger ? float(int32_t(sums[i])) : float(sums[i]);
    values[i] = dequantize(sum, per_token(vectors.token_scale, at), per_channel(vectors.channel_scale, at),
                           per_channel(vectors.bias, at));
  });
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

}  // namespace qgemm::dense
