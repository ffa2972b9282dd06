#include "epilogue/arithmetic.h"
#include "kernels/common/launch.h"
#include "kernels/moe/passes.h"
#include "kernels/moe/routing.cuh"
#include "kernels/quantize/scale.cuh"
#include "kernels/quantize/threads.h"
#include "plan/tile.h"

namespace qgemm::moe {
namespace {

using namespace quantize;

static_assert(kLongestRow == kMostThreads * kHeld * kPacket);

struct RowJob {
  Routing routing;
  Quantization job;
};

// A packet of 16-bit values that stays in four registers, where a Packet's would take eight.
template <class T>
struct Packed {
  uint4 words;

  __device__ __forceinline__ void load(const void* matrix, int64_t offset) {
    words = __ldcg(reinterpret_cast<const uint4*>(static_cast<const T*>(matrix) + offset));
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w;
    if constexpr (std::is_same_v<T, __half>) return __ushort_as_half(word >> 16 * (i % 2));
    return __uint_as_float(i % 2 ? word & 0xFFFF0000 : word << 16);
  }
};

// Of the packet at `i` among a thread's.
__device__ __forceinline__ int column_of(int i) { return (threadIdx.x + i * blockDim.x) * kPacket; }

// Quantizes the row that the block holds, into each of the `count` rows that `row_at` names.
template <class T, class RowAt>
__device__ __forceinline__ void quantize_row(const Quantization& job,
                                             const Packet<T> (&held)[kHeld], int count,
                                             RowAt row_at) {
  const bool one_scale = job.tile_columns >= job.k;
  Range<false> whole;
  if (one_scale) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) < job.k) whole.include(held[i]);
    }
    whole.join_block();
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = column_of(i);
    if (column - int(threadIdx.x % 32) * kPacket >= job.k) break;
    Range<false> range = whole;
    if (!one_scale) {
      if (column < job.k) range.include(held[i]);
      range.join_lanes(kScaleBlock / kPacket);
    }
    // The reciprocal is off by a rounding at most, and the conversions saturate.
    const float scale = symmetric_scale(job.rule, range.high, INFINITY), factor = __frcp_rn(scale);
    float quotients[kPacket];
#pragma unroll
    for (int at = 0; at < kPacket; ++at) quotients[at] = held[i][at] * factor;
    const uint2 codes =
        job.code == Code::kInt8
            ? uint2{encode_tame_int8(quotients, 0), encode_tame_int8(quotients + 4, 0)}
            : uint2{encode_e4m3(quotients), encode_e4m3(quotients + 4)};
    const bool writes_scale = one_scale ? column == 0 : column % kScaleBlock == 0;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const int row = row_at(j);
      if (row < 0 || column >= job.k) continue;
      store_codes<true>(job, row, column, kPacket, codes);
      if (writes_scale) at_tile(job.scales, row, column / kScaleBlock) = scale;
    }
  }
}

// A block for each token. With few choices, more blocks follow, with a warp for each expert's end.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    scatter_tokens(const __grid_constant__ RowJob params) {
  const Routing& routing = params.routing;
  const Quantization& job = params.job;
  __shared__ int rows[kMostTopk];
  const int token = blockIdx.x;
  wait_for_predecessor();
  if (token >= routing.tokens) {
    const int expert = ((token - routing.tokens) * blockDim.x + threadIdx.x) / 32;
    if (expert >= routing.experts) return;
    const int end = count_before(routing, expert + 1, 0);
    if (threadIdx.x % 32 == 0) routing.ends[expert] = end;
    return;
  }

  Packet<T> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) < job.k) held[i] = load<T, true>(job, token, column_of(i), kPacket);
  }
  place_choices(routing, token, rows);
  quantize_row(job, held, routing.topk, [&](int j) { return rows[j]; });
}

template <Gate kGate>
__device__ __forceinline__ float gate_value(float gate, float up) {
  constexpr float kOaiLimit = 7.0f, kOaiSlope = 1.702f;
  if constexpr (kGate == Gate::kSilu) return activate<Activation::kSilu>(gate) * up;
  if constexpr (kGate == Gate::kGelu) return activate<Activation::kGelu>(gate) * up;
  if constexpr (kGate == Gate::kGeluTanh) return activate<Activation::kGeluTanh>(gate) * up;
  gate = smaller(gate, kOaiLimit);
  return gated(gate, kOaiSlope * gate) * (larger(smaller(up, kOaiLimit), -kOaiLimit) + 1.0f);
}

// A block for each row. Nothing reads the results for rows that no expert has. A map leaves many of
// those, and only then is it worth the wait to ask.
template <class T, Gate kGate>
__global__ void __launch_bounds__(kMostThreads) gate_rows(const __grid_constant__ RowJob params) {
  const Routing& routing = params.routing;
  const Quantization& job = params.job;
  const int row = blockIdx.x;
  wait_for_predecessor();
  if (routing.map.data && row >= routing.ends[routing.experts - 1]) return;

  Packed<T> gates[kHeld] = {}, ups[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) >= job.k) break;
    gates[i].load(job.x, row * job.x_pitch + column_of(i));
    ups[i].load(job.x, row * job.x_pitch + column_of(i) + job.k);
  }
  Packet<float> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = {};
    if (column_of(i) >= job.k) continue;
#pragma unroll
    for (int at = 0; at < kPacket; ++at)
      held[i].at[at] = gate_value<kGate>(gates[i][at], ups[i][at]);
  }
  quantize_row(job, held, 1, [&](int) { return row; });
}

struct Combination {
  Routing routing;
  Rows<const void> y;
  Rows<void> out;
  int columns;
};

constexpr int kCombineThreads = 128;

// A thread for each packet of the output.
template <class T>
__global__ void __launch_bounds__(kCombineThreads, 6)
    combine_rows(const __grid_constant__ Combination job) {
  const Routing& routing = job.routing;
  const int across = divide_up(job.columns, kCombineThreads * kPacket), token = blockIdx.x / across;
  const int column = ((blockIdx.x - token * across) * kCombineThreads + threadIdx.x) * kPacket;
  wait_for_predecessor();
  if (column >= job.columns) return;

  float sums[kPacket] = {};
#pragma unroll 1
  for (int first = 0; first < routing.topk; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
    Packed<T> values[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int choice = token * routing.topk + min(first + j, routing.topk - 1);
      rows[j] = routing.rows[choice], weights[j] = routing.weights[choice];
      if (first + j >= routing.topk) rows[j] = -1;
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (rows[j] >= 0) values[j].load(job.y.data, rows[j] * job.y.pitch + column);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (rows[j] < 0) continue;
#pragma unroll
      for (int at = 0; at < kPacket; ++at) sums[at] = fmaf(weights[j], values[j][at], sums[at]);
    }
  }
  Packet<T> result;
#pragma unroll
  for (int at = 0; at < kPacket; ++at) result.at[at] = T(sums[at]);
  *reinterpret_cast<Packet<T>*>(static_cast<T*>(job.out.data) + token * job.out.pitch + column) =
      result;
}

template <class Params>
void start(void (*kernel)(Params), int blocks, int threads, cudaStream_t stream,
           const Params& params) {
  launch_dependent(reinterpret_cast<const void*>(kernel), {dim3(blocks), dim3(threads), stream},
                   &params);
}

template <class T>
auto gate_kernel(Gate gate) {
  return gate == Gate::kSilu       ? gate_rows<T, Gate::kSilu>
         : gate == Gate::kGelu     ? gate_rows<T, Gate::kGelu>
         : gate == Gate::kGeluTanh ? gate_rows<T, Gate::kGeluTanh>
                                   : gate_rows<T, Gate::kSwigluOai>;
}

}  // namespace

void scatter(const Routing& routing, const Quantization& job, cudaStream_t stream) {
  const int threads = block_threads(job.m, job.k / kPacket, kHeld);
  int blocks = routing.tokens;
  if (routing.tokens * routing.topk <= kFewChoices) {
    blocks += divide_up(routing.experts, threads / 32);
  } else {
    start(rank_choices, 1, kRankThreads, stream, routing);
  }
  start(job.x_type == Float::kBF16 ? scatter_tokens<__nv_bfloat16> : scatter_tokens<__half>, blocks,
        threads, stream, {routing, job});
}

void activate_rows(const Routing& routing, Gate gate, const Quantization& job,
                   cudaStream_t stream) {
  start(job.x_type == Float::kBF16 ? gate_kernel<__nv_bfloat16>(gate) : gate_kernel<__half>(gate),
        job.m, block_threads(job.m, job.k / kPacket, kHeld), stream, {routing, job});
}

void combine(const Routing& routing, Rows<const void> y, Rows<void> out, int columns, Float type,
             cudaStream_t stream) {
  start(type == Float::kBF16 ? combine_rows<__nv_bfloat16> : combine_rows<__half>,
        routing.tokens * divide_up(columns, kCombineThreads * kPacket), kCombineThreads, stream,
        {routing, y, out, columns});
}

}  // namespace qgemm::moe
