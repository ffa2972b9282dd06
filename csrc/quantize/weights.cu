#include "plan/portable.h"
#include "quantize/weights.h"
#include "sm90/dependent.cuh"
#include "sm90/launch.h"

namespace qgemm {
namespace {

constexpr int kWarps = 4, kUnit = sizeof(uint4);

// The 16 bytes at `from`, which may lie anywhere. Only `left` of them exist; zeros are the rest.
__device__ __forceinline__ uint4 load_unit(const uint8_t* from, int left) {
  const int offset = reinterpret_cast<uintptr_t>(from) % kUnit, shift = offset % 4;
  if (offset == 0 && left >= kUnit) return __ldcg(reinterpret_cast<const uint4*>(from));
  uint32_t words[5] = {};
  if (left >= sizeof(words)) {
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = reinterpret_cast<const uint32_t*>(from - shift)[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift);
  } else {
#pragma unroll
    for (int i = 0; i < kUnit; ++i) words[i / 4] |= uint32_t(i < left ? from[i] : 0) << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// A warp for each row.
__global__ void __launch_bounds__(32 * kWarps)
    prepare_rows(const __grid_constant__ WeightPreparation job) {
  constexpr int kInFlight = 4, kOnes = 0x01010101;
  const int row = blockIdx.x * kWarps + threadIdx.y;
  wait_for_predecessor();
  if (row >= job.n) return;
  const auto* const from = static_cast<const uint8_t*>(job.codes.data) + row * job.codes.pitch;
  auto* const to = static_cast<uint8_t*>(job.padded.data) + row * job.padded.pitch;
  int sum = 0;
  for (int first = threadIdx.x * kUnit; first < job.k; first += kInFlight * 32 * kUnit) {
    uint4 units[kInFlight] = {};
#pragma unroll
    for (int i = 0, k = first; i < kInFlight; ++i, k += 32 * kUnit) {
      if (k < job.k) units[i] = load_unit(from + k, job.k - k);
    }
#pragma unroll
    for (int i = 0, k = first; i < kInFlight; ++i, k += 32 * kUnit) {
      const auto [x, y, z, w] = units[i];
      if (job.padded.data && k < job.k) *reinterpret_cast<uint4*>(to + k) = units[i];
      sum = __dp4a(int(x), kOnes, __dp4a(int(y), kOnes, sum));
      sum = __dp4a(int(z), kOnes, __dp4a(int(w), kOnes, sum));
    }
  }
  sum = __reduce_add_sync(~0u, sum);
  if (job.sums && threadIdx.x == 0) job.sums[row] = sum;
}

}  // namespace

void prepare_weights(const WeightPreparation& job, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(prepare_rows),
                   {divide_up(job.n, kWarps), {32, kWarps}, stream}, &job);
}

}  // namespace qgemm
