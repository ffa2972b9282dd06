// The groups of a grouped GEMM whose strides TMA cannot follow: those that are not multiples of 16
// bytes, or that make rows overlap or leave their tensor. Plain loops multiply these.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "epilogue/arithmetic.h"
#include "gemm/gemm.h"

namespace qgemm::strided {

// A CTA multiplies a square tile of this side, as much of K at a time.
constexpr int kSide = 32, kWarps = 8, kRowsAWarp = kSide / kWarps, kThreads = kSide * kWarps;

// One group's rows of `length` elements, in a tensor of `size`.
struct Walk {
  int64_t start, stride, length, size;

  // Where `row` starts, or -1 if it would leave the tensor.
  __device__ int64_t at(int row) const {
    const __int128 first = start + __int128(row) * stride;
    return first >= 0 && first <= size - length ? int64_t(first) : -1;
  }

  __device__ bool holds_apart(int rows) const { return stride >= length && at(rows - 1) >= 0; }
};

struct Walks {
  Walk a, b, out;
};

// Of the group whose first row is `start`.
__device__ inline Walks walks_of(const GroupedGemm& grouped, int group, int start) {
  const Gemm& gemm = grouped.gemm;
  const auto walk = [&](int64_t first, const Indices& strides, int64_t pitch, int length,
                        int64_t last_row) {
    return Walk{first, strides.data ? strides[group] : pitch, length, last_row + length};
  };
  const int64_t last_weights = (grouped.groups - 1) * grouped.weights_stride;
  return {walk(start * gemm.a.pitch, grouped.strides.a, gemm.a.pitch, gemm.k,
               (gemm.m - 1) * gemm.a.pitch),
          walk(group * grouped.weights_stride, grouped.strides.b, gemm.b.pitch, gemm.k,
               last_weights + (gemm.n - 1) * gemm.b.pitch),
          walk(start * gemm.out.pitch, grouped.strides.out, gemm.out.pitch, gemm.n,
               (gemm.m - 1) * gemm.out.pitch)};
}

// The whole grid shares the group's tiles.
template <class Code, class Accumulator>
__device__ void multiply_group(const GroupedGemm& grouped, int group) {
  __shared__ Accumulator tokens[kSide][kSide], weights[kSide][kSide + 1];
  const Gemm& gemm = grouped.gemm;
  const auto [start, end] = sized_rows(grouped.bounds, grouped.problem_sizes, group, gemm);
  const Walks walks = walks_of(grouped, group, start);
  const Walk &a = walks.a, &b = walks.b, &out = walks.out;
  const int lane = threadIdx.x % kSide, first = threadIdx.x / kSide * kRowsAWarp,
            rows = end - start;
  const int64_t across = divide_up(gemm.n, kSide), tiles = across * divide_up(rows, kSide);

  for (int64_t tile = (blockIdx.x + group) % gridDim.x; tile < tiles; tile += gridDim.x) {
    const int row = tile / across * kSide + first, left = tile % across * kSide;
    int64_t from_a[kRowsAWarp], from_b[kRowsAWarp];
#pragma unroll
    for (int i = 0; i < kRowsAWarp; ++i)
      from_a[i] = a.at(row + i), from_b[i] = b.at(left + first + i);
    Accumulator acc[kRowsAWarp] = {};
    for (int k = lane; k - lane < gemm.k; k += kSide) {
      const auto read = [&](const void* codes, int64_t at) -> Accumulator {
        return at >= 0 && k < gemm.k ? Accumulator(static_cast<const Code*>(codes)[at + k]) : 0;
      };
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRowsAWarp; ++i) {
        tokens[first + i][lane] = read(gemm.a.data, from_a[i]);
        weights[first + i][lane] = read(gemm.b.data, from_b[i]);
      }
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kSide * kRowsAWarp; ++j) {
        acc[j / kSide] += tokens[first + j / kSide][j % kSide] * weights[lane][j % kSide];
      }
    }

    const int channel = left + lane;
    if (channel >= gemm.n || b.at(channel) < 0) continue;
    const auto &of_token = gemm.epilogue.token_scale, &of_channel = gemm.epilogue.channel_scale;
#pragma unroll
    for (int i = 0; i < kRowsAWarp; ++i) {
      const int64_t to = out.at(row + i);
      if (row + i >= rows || from_a[i] < 0 || to < 0) continue;
      const float value = dequantize(
          acc[i], of_token.data[(start + row + i) * of_token.stride],
          of_channel.data[group * of_channel.group_stride + channel * of_channel.stride], kNoBias);
      const auto store = [&](auto rounded) {
        static_cast<decltype(rounded)*>(gemm.out.data)[to + channel] = rounded;
      };
      gemm.output == Float::kFP32   ? store(value)
      : gemm.output == Float::kFP16 ? store(__half(value))
                                    : store(__nv_bfloat16(value));
    }
  }
}

}  // namespace qgemm::strided
