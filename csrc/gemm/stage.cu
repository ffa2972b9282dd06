#include "formats/e2m1.cuh"
#include "formats/fp8.cuh"
#include "gemm/stage.h"
#include "sm90/dependent.cuh"
#include "sm90/launch.h"
#include "sm90/pipeline.cuh"

namespace qgemm {
namespace {

using Bf16Pair = Pair<__nv_bfloat16>;

constexpr int kThreads = 128;
constexpr int kMxBlock = 32, kMxNan = 255;
constexpr int kChannels = 16;  // whose scales a CTA lays out

struct Job {
  Staging from;
  int m, n, k, blocks;
  bool for_4_bits;
  uint4* tokens;
  uint4* records;
  float* channel_scales;
  int token_ctas, channel_ctas;  // the second for each group
};

// Up to 16 bytes, with zeros after `count`. A row's end may be the end of its tensor's memory.
__device__ __forceinline__ uint4 load_bytes(const uint8_t* from, int count) {
  if (count >= 16) return __ldcg(reinterpret_cast<const uint4*>(from));
  uint4 words = {};
#pragma unroll 1
  while (count > 0) {
    words = {words.x << 8 | __ldcg(from + --count), __funnelshift_l(words.x, words.y, 8),
             __funnelshift_l(words.y, words.z, 8), __funnelshift_l(words.z, words.w, 8)};
  }
  return words;
}

// One block's values as pairs, in their own order, from the start of `words`.
__device__ __forceinline__ void decode_block(Element element, uint32_t scale,
                                             uint32_t (&words)[16]) {
  // Byte 0 is a denormal, and 255 is a NaN: infinity times zero.
  Bf16Pair factor = Bf16Pair::twice(max(scale << 7, 1u << 6));
  factor = factor.multiply_add({0}, factor);
#pragma unroll
  for (int i = 15; i >= 0; --i) {
    Bf16Pair pair;
    if (element == Element::kE2M1) {
      const uint32_t byte = words[i / 4] >> i % 4 * 8 & 0xFF;
      pair = e2m1_pair<__nv_bfloat16>(byte | byte << 12, 0) * Bf16Pair::power_of_two(126);
    } else if (element == Element::kE4M3) {
      pair = fp8_pair<__nv_bfloat16, Element::kE4M3>(words[i / 2], i % 2);
    } else {
      pair = fp8_pair<__nv_bfloat16, Element::kE5M2>(words[i / 2], i % 2);
    }
    words[i] = (pair * factor).bits;
  }
}

// A thread for each block of a token. What lies past the row's end becomes zero.
__device__ __forceinline__ void stage_tokens(const Job& job) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int token = index / job.blocks, block = index - int64_t(token) * job.blocks;
  const MxScales& scales = job.from.token_scales;
  const int bits = scales.data ? bits_of(job.from.token_element) : 16;
  const int values = min(job.k - block * kMxBlock, kMxBlock);
  const uint8_t* const from = static_cast<const uint8_t*>(job.from.tokens.data) +
                              token * job.from.tokens.pitch + int64_t(block) * kMxBlock * bits / 8;
  wait_for_predecessor();
  if (token >= job.m) return;

  uint32_t words[16];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 packet = load_bytes(from + 16 * i, divide_up(values * bits, 8) - 16 * i);
    words[4 * i] = packet.x, words[4 * i + 1] = packet.y;
    words[4 * i + 2] = packet.z, words[4 * i + 3] = packet.w;
  }
  if (scales.data) {
    decode_block(job.from.token_element, scales.data[token * scales.pitch + block], words);
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i] &= values > 2 * i + 1 ? ~0u : values > 2 * i ? 0xFFFF : 0;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](int t) {  // what thread t of a quad multiplies by its register i
      if (!job.for_4_bits) return words[i / 2 * 8 + 2 * t + i % 2];
      const uint32_t early = words[4 * t + i / 2], late = words[4 * t + i / 2 + 2];
      return i % 2 ? highs(early, late) : lows(early, late);
    };
    job.tokens[4 * index + i] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// A thread for each block of kChannels rows. It reads them twice: first for each row's largest.
__device__ __forceinline__ void stage_scales(const Job& job, int cta) {
  __shared__ uint32_t tops[kChannels];
  const int group = cta / job.channel_ctas, own = cta - group * job.channel_ctas;
  const MxScales& scales = job.from.weight_scales;
  const auto byte_at = [&](int row, int block) -> uint32_t {
    const int channel = min(own * kChannels + row, job.n - 1);
    return scales.data[group * scales.group_stride + channel * scales.pitch + block];
  };
  const int* const ends = job.from.ends;
  if (!ends) {  // L2 is coherent, so this may come before the wait
    constexpr int kSector = 32;
    const int channel = min(own * kChannels + int(threadIdx.x) % kChannels, job.n - 1);
    const uint8_t* const row = scales.data + channel * scales.pitch;
    for (int at = threadIdx.x / kChannels * kSector; at < job.blocks;
         at += kThreads / kChannels * kSector) {
      prefetch_to_l2(row + at);
    }
  }
  if (threadIdx.x < kChannels) tops[threadIdx.x] = 0;
  __syncthreads();
  wait_for_predecessor();
  if (ends && ends[group] == (group ? ends[group - 1] : 0)) return;

  uint32_t top[kChannels] = {};
#pragma unroll 2
  for (int block = threadIdx.x; block < job.blocks; block += kThreads) {
#pragma unroll
    for (int row = 0; row < kChannels; ++row) top[row] = max(top[row], byte_at(row, block));
  }
  uint32_t mine = 0;
#pragma unroll
  for (int row = 0; row < kChannels; ++row) {
    const uint32_t of_warp = __reduce_max_sync(~0u, top[row]);
    if (threadIdx.x % 32 == row) mine = of_warp;
  }
  if (threadIdx.x % 32 < kChannels) atomicMax(tops + threadIdx.x % 32, mine);
  __syncthreads();

  if (threadIdx.x < kChannels) {
    const uint32_t byte = tops[threadIdx.x];
    job.channel_scales[int64_t(cta) * kChannels + threadIdx.x] =
        __uint_as_float(byte == kMxNan ? ~0u : max(byte << 23, 1u << 22));
  }
  uint32_t shifts[kChannels / 4] = {};
#pragma unroll
  for (int row = 0; row < kChannels; ++row) {
    shifts[row / 4] |= (254 - min(tops[row], 254u)) << row % 4 * 8;
  }
#pragma unroll 2
  for (int block = threadIdx.x; block < job.blocks; block += kThreads) {
    const auto word = [&](int i) {
      return shifts[i] + (byte_at(4 * i, block) | byte_at(4 * i + 1, block) << 8 |
                          byte_at(4 * i + 2, block) << 16 | byte_at(4 * i + 3, block) << 24);
    };
    job.records[(int64_t(group) * job.blocks + block) * job.channel_ctas + own] = {
        word(0), word(1), word(2), word(3)};
  }
}

__global__ void __launch_bounds__(kThreads) stage_operands(const __grid_constant__ Job job) {
  blockIdx.x < job.token_ctas ? stage_tokens(job) : stage_scales(job, blockIdx.x - job.token_ctas);
}

}  // namespace

int64_t staged_scale_bytes(int groups, int n, int k) {
  return int64_t(groups) * round_up(n, kChannels) * (sizeof(float) + divide_up(k, kMxBlock));
}

void stage(const Staging& staging, Gemm& gemm, void* scale_space, cudaStream_t stream) {
  trace([] {
    return std::string("stage: the tokens and the scales, for weights as they are stored");
  });
  const int blocks = divide_up(gemm.k, kMxBlock), pitch = round_up(gemm.n, kChannels);
  auto* const channel_scales = static_cast<float*>(scale_space);
  auto* const records = reinterpret_cast<uint4*>(channel_scales + int64_t(staging.groups) * pitch);
  const Job job{staging,
                gemm.m,
                gemm.n,
                gemm.k,
                blocks,
                bits_of(kDecoders[gemm.mixed.decoder].element) == 4,
                static_cast<uint4*>(const_cast<void*>(gemm.a.data)),
                records,
                channel_scales,
                int(divide_up<int64_t>(int64_t(gemm.m) * blocks, kThreads)),
                pitch / kChannels};
  const dim3 grid(job.token_ctas + staging.groups * job.channel_ctas);
  launch_dependent(reinterpret_cast<const void*>(stage_operands), {grid, kThreads, stream}, &job);

  gemm.k = staged_pitch(gemm.k);
  gemm.mixed.scales = {records, ScaleType::kE8M0, 1, kMxBlock, blocks, pitch};
  gemm.epilogue.channel_scale = {channel_scales, 1, pitch};
}

}  // namespace qgemm
