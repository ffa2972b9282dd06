// The groups of a grouped GEMM whose rows do not lie where TMA's descriptors expect them. Only the
// device knows which those are, so this plain kernel follows the other, and usually finds none.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "epilogue/arithmetic.h"
#include "gemm/launch.h"
#include "sm90/dependent.cuh"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

// A CTA multiplies a square tile of this side, as much of K at a time.
constexpr int kSide = 32, kWarps = 8, kRowsAWarp = kSide / kWarps;

// One group's rows of `length` elements, in a tensor of `size`.
struct Walk {
  int64_t start, stride, length, size;

  // Where `row` starts, or -1 if it would leave the tensor.
  __device__ int64_t at(int row) const {
    const __int128 first = start + __int128(row) * stride;
    return first >= 0 && first <= size - length ? int64_t(first) : -1;
  }
};

template <class Code, class Accumulator>
__device__ void multiply_group(const GroupedGemm& grouped, int group) {
  __shared__ Accumulator tokens[kSide][kSide], weights[kSide][kSide + 1];
  const Gemm& gemm = grouped.gemm;
  const auto [start, end] = sized_rows(grouped.bounds, grouped.problem_sizes, group, gemm);
  const Walk a{start * gemm.a.pitch, grouped.strides.a[group], gemm.k,
               (gemm.m - 1) * gemm.a.pitch + gemm.k};
  const Walk b{
      group * grouped.weights_stride, grouped.strides.b[group], gemm.k,
      (grouped.groups - 1) * grouped.weights_stride + (gemm.n - 1) * gemm.b.pitch + gemm.k};
  const Walk out{start * gemm.out.pitch, grouped.strides.out[group], gemm.n,
                 (gemm.m - 1) * gemm.out.pitch + gemm.n};
  const int lane = threadIdx.x, first = threadIdx.y * kRowsAWarp, rows = end - start;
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

template <class Code, class Accumulator>
__global__ void __launch_bounds__(kSide* kWarps)
    strided_gemm(const __grid_constant__ GroupedGemm grouped) {
  const auto is_strided = [&](int group) { return !grouped.strides.match(grouped.gemm, group); };
  wait_for_predecessor();
  bool any = false;
  for (int group = threadIdx.y * kSide + threadIdx.x; group < grouped.groups;
       group += kSide * kWarps) {
    any |= is_strided(group);
  }
  if (!__syncthreads_or(any)) return;
  for (int group = 0; group < grouped.groups; ++group) {
    if (is_strided(group)) multiply_group<Code, Accumulator>(grouped, group);
  }
}

}  // namespace

void launch_strided_groups(const GroupedGemm& grouped, cudaStream_t stream) {
  constexpr int kCtasPerSm = 2;
  trace([] { return "strided_gemm: any groups whose strides are not those of their tensors"; });
  const auto kernel = grouped.gemm.operands == Operands::kInt8 ? strided_gemm<int8_t, int>
                                                               : strided_gemm<__nv_fp8_e4m3, float>;
  const dim3 grid(kCtasPerSm * current_context().device.sms());
  launch_dependent(reinterpret_cast<const void*>(kernel), {grid, {kSide, kWarps}, stream},
                   &grouped);
}

}  // namespace qgemm
