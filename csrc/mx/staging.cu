#include "formats/mx.cuh"
#include "moe/choices.cuh"
#include "mx/staging.h"
#include "sm90/dependent.cuh"
#include "sm90/launch.h"
#include "sm90/scan.cuh"
#include "sm90/store.cuh"

namespace qgemm::mx {
namespace {

constexpr int kThreads = 128;
constexpr int kUnit = 32;  // places of a staged row that one thread writes

// For the end of a row, which may be the end of its tensor's memory.
__device__ __forceinline__ uint4 load_bytes(const uint8_t* from, int count) {
  uint4 words = {};
#pragma unroll 1
  while (count > 0) {
    words = {words.x << 8 | __ldcg(from + --count), __funnelshift_l(words.x, words.y, 8),
             __funnelshift_l(words.y, words.z, 8), __funnelshift_l(words.z, words.w, 8)};
  }
  return words;
}

// Eight values of a row, from `first`. All its loads are issued before any is waited for.
struct Packet {
  uint4 words = {};
  uint32_t scale = 0;

  __device__ __forceinline__ void load(const Source& x, int row, int first) {
    if (first >= x.k) return;
    const int size = !x.scales.data ? 16 : x.element == Element::kE2M1 ? 4 : 8;  // in bytes
    const uint8_t* const bytes = x.bytes.data + row * x.bytes.pitch + first / 8 * size;
    if (x.scales.data) scale = x.scales.data[row * x.scales.pitch + first / kBlock];
    if (x.k - first < 8) {
      words = load_bytes(bytes, divide_up((x.k - first) * size, 8));
    } else if (size == 16) {
      words = __ldcg(reinterpret_cast<const uint4*>(bytes));
    } else if (size == 8) {
      reinterpret_cast<uint2&>(words) = __ldcs(reinterpret_cast<const uint2*>(bytes));
    } else {
      words.x = __ldcs(reinterpret_cast<const uint32_t*>(bytes));
    }
  }

  // In 16 bits, with zeros past the row's end.
  __device__ __forceinline__ uint4 values(const Source& x, int first) const {
    uint4 result = words;
    if (x.scales.data) {
      uint32_t pairs[4];
      if (x.element == Element::kE2M1) {
        spread_e2m1(words.x, pairs);
        scale_pairs(pairs, (127 + kE2M1Deficit) * kBothExponents);
      } else if (x.element == Element::kE4M3) {
        spread_fp8<Element::kE4M3>(words.x, words.y, pairs);
      } else {
        spread_fp8<Element::kE5M2>(words.x, words.y, pairs);
      }
      scale_pairs(pairs, factors_of(scale));
      result = {lows(pairs[0], pairs[1]), lows(pairs[2], pairs[3]), highs(pairs[0], pairs[1]),
                highs(pairs[2], pairs[3])};
    }
    if (const int inside = x.k - first; inside < 8) {
      const auto mask = [&](int i) { return inside > i + 1 ? ~0u : inside > i ? 0xFFFFu : 0u; };
      result = {result.x & mask(0), result.y & mask(2), result.z & mask(4), result.w & mask(6)};
    }
    return result;
  }
};

struct Unit {
  uint4 packets[4];

  __device__ __forceinline__ void load(const Staging& job, int token, int unit) {
    Packet held[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) held[t].load(job.x, token, source_of(job.element, unit, t));
#pragma unroll
    for (int t = 0; t < 4; ++t) packets[t] = held[t].values(job.x, source_of(job.element, unit, t));
  }

  __device__ __forceinline__ void store(const Staging& job, int token, int unit) const {
    const int64_t pitch = staged_pitch(job.element, job.x.k) / 8;
    uint4* const to = static_cast<uint4*>(job.staged) + (token << job.x.halved) * pitch + 4 * unit;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint4 most = reorder(packets, j);
      if (job.x.halved) {
        const auto split = [](uint32_t& pair) {
          const uint32_t low = halve(__ushort_as_half(pair));
          const uint32_t high = halve(__ushort_as_half(pair >> 16));
          pair = lows(low, high);
          return highs(low, high);
        };
        to[pitch + j] = {split(most.x), split(most.y), split(most.z), split(most.w)};
      }
      to[j] = most;
    }
  }
};

// A thread for each unit.
__global__ void __launch_bounds__(kThreads) stage_tokens(const __grid_constant__ Staging job) {
  const int units = staged_pitch(job.element, job.x.k) / kUnit;
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int token = index / units, unit = index % units;
  wait_for_predecessor();
  if (token >= job.x.m) return;
  Unit held;
  held.load(job, token, unit);
  held.store(job, token, unit);
}

struct Decoding {
  Source codes;
  Rows<void> out;
};

constexpr int kDecodedRows = 4, kDecodedColumns = 8 * kThreads;  // by a block

__global__ void __launch_bounds__(kThreads) decode_rows(const __grid_constant__ Decoding job) {
  const auto& [x, out] = job;
  const int across = divide_up(x.k, kDecodedColumns), top = blockIdx.x / across * kDecodedRows;
  const int first = blockIdx.x % across * kDecodedColumns + 8 * threadIdx.x;
  wait_for_predecessor();
  if (first >= x.k) return;
  Packet held[kDecodedRows];
#pragma unroll
  for (int i = 0; i < kDecodedRows; ++i) held[i].load(x, min(top + i, x.m - 1), first);
#pragma unroll
  for (int i = 0; i < kDecodedRows; ++i) {
    uint16_t* const to = static_cast<uint16_t*>(out.data) + (top + i) * out.pitch + first;
    store_if(top + i < x.m, to, held[i].values(x, first));
  }
}

struct Scattering {
  moe::Routing routing;
  Staging job;
  int slices, slice_size;
};

constexpr int kScatterThreads = 256;
constexpr int kScatterBlocks = 512, kLeastSlice = 32;  // every block reads every choice

__device__ __forceinline__ int expert_of(const moe::Routing& routing, int choice) {
  int expert[1];
  moe::find_experts(routing, choice, 0, expert);
  return expert[0];
}

// A block for each expert and each slice of the choices. It counts those that sort before its own.
__global__ void __launch_bounds__(kScatterThreads)
    scatter_tokens(const __grid_constant__ Scattering params) {
  const auto& [routing, job, slices, slice_size] = params;
  __shared__ int totals[kScatterThreads / 32], tokens[kScatterThreads], sum;
  const int choices = routing.tokens * routing.topk,
            units = staged_pitch(job.element, job.x.k) / kUnit;
  const int expert = blockIdx.x / slices, slice = blockIdx.x % slices;
  const int begin = slice * slice_size, end = min(begin + slice_size, choices);
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();

  wait_for_predecessor();
  int own = begin + threadIdx.x < end ? expert_of(routing, begin + threadIdx.x) : -1, earlier = 0;
#pragma unroll 2
  for (int choice = threadIdx.x; choice < choices; choice += kScatterThreads) {
    earlier += expert_of(routing, choice) < expert + (choice < begin);
  }
  earlier = __reduce_add_sync(~0u, earlier);
  if (threadIdx.x % 32 == 0) atomicAdd(&sum, earlier);
  __syncthreads();

  int row = sum;
#pragma unroll 1
  for (int choice = begin + threadIdx.x; choice - int(threadIdx.x) < end;) {
    const int place = scan_cta<Join::kSum>(own == expert, totals);
    if (own == expert) tokens[place] = choice / routing.topk, routing.rows[choice] = row + place;
    if (own == routing.experts && expert == 0) routing.rows[choice] = -1;
    const int count = __syncthreads_count(own == expert);
    choice += kScatterThreads;
    own = choice < end ? expert_of(routing, choice) : -1;
#pragma unroll 1
    for (int at = threadIdx.x; at < count * units; at += kScatterThreads) {
      Unit held;
      held.load(job, tokens[at / units], at % units);
      held.store(job, row + at / units, at % units);
    }
    row += count;
  }
  if (slice == slices - 1 && threadIdx.x == 0) routing.ends[expert] = row;
}

}  // namespace

void stage(const Staging& job, cudaStream_t stream) {
  trace([] { return "stage: the tokens in bfloat16, in the order of the decoded weights"; });
  const int64_t units = int64_t(job.x.m) * (staged_pitch(job.element, job.x.k) / kUnit);
  const dim3 grid(divide_up<int64_t>(units, kThreads));
  launch_dependent(reinterpret_cast<const void*>(stage_tokens), {grid, kThreads, stream}, &job);
}

void decode(const Source& codes, Rows<void> out, cudaStream_t stream) {
  trace(
      [&] { return std::string("decode: ") + kElementNames[int(codes.element)] + " to bfloat16"; });
  const dim3 grid(divide_up(codes.m, kDecodedRows) * divide_up(codes.k, kDecodedColumns));
  const Decoding job{codes, out};
  launch_dependent(reinterpret_cast<const void*>(decode_rows), {grid, kThreads, stream}, &job);
}

void scatter(const moe::Routing& routing, const Staging& job, cudaStream_t stream) {
  trace([] { return "scatter: sort the choices, and copy each token into its experts' rows"; });
  const int choices = routing.tokens * routing.topk;
  const int most = divide_up(kScatterBlocks, routing.experts);
  const int slice_size = std::max(divide_up(choices, most), kLeastSlice);
  const Scattering params{routing, job, divide_up(choices, slice_size), slice_size};
  launch_dependent(reinterpret_cast<const void*>(scatter_tokens),
                   {routing.experts * params.slices, kScatterThreads, stream}, &params);
}

}  // namespace qgemm::mx
