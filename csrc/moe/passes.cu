
#include "moe/packed.cuh"
#include "moe/passes.h"
#include "moe/routing.cuh"
#include "plan/tile.h"
#include "quantize/scale.cuh"
#include "quantize/threads.h"
#include "sm90/launch.h"
#include "sm90/store.cuh"

namespace qgemm::moe {
namespace {

using namespace quantize;

static_assert(kLongestRow == kMostThreads * kHeld * kPacket);

struct RowJob {
  Routing routing;
  Quantization job;
  bool weight_only;
  int* sources;
  Gate gate;
};

// In place of the function that gives each of a token's choices its factor.
struct Unweighted {
  __device__ float operator()(int) const { return 1; }
};

// Of the packet at `i` among a thread's.
__device__ __forceinline__ int column_of(int i) { return (threadIdx.x + i * blockDim.x) * kPacket; }

// Quantizes the row that the CTA holds, into each of the `count` rows that `row_at` names. Its
// codes go to `codes_row` instead, unless that is negative.
template <class T, class RowAt, class WeightAt = Unweighted>
__device__ __forceinline__ void quantize_row(const Quantization& job,
                                             const Packet<T> (&held)[kHeld], int count,
                                             RowAt row_at, int codes_row = -1,
                                             WeightAt weight_at = {}) {
  const bool one_scale = job.tile_columns >= job.k;
  Range<false> whole;
  if (one_scale) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) < job.k) whole.include(held[i]);
    }
    whole.join_cta();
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
    const float scale = symmetric_scale(job.rule, range.high, INFINITY);
    const uint2 codes = encode_by_reciprocal(held[i], scale, job.code == Code::kInt8);
    const bool writes_scale = one_scale ? column == 0 : column % kScaleBlock == 0;
    if (codes_row >= 0 && column < job.k) store_codes<true>(job, codes_row, column, kPacket, codes);
    if (codes_row >= 0 && !writes_scale) continue;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const int row = row_at(j);
      if (row < 0 || column >= job.k) continue;
      if (codes_row < 0) store_codes<true>(job, row, column, kPacket, codes);
      if (writes_scale) at_tile(job.scales, row, column / kScaleBlock) = scale * weight_at(j);
    }
  }
}

// The same, but in T's 16 bits.
template <class T, class Held, class RowAt, class WeightAt = Unweighted>
__device__ __forceinline__ void copy_row(const Quantization& job, const Packet<Held> (&held)[kHeld],
                                         int count, RowAt row_at, WeightAt weight_at = {}) {
  constexpr bool kScaled = std::is_same_v<T, __half> && std::is_same_v<Held, float>;
  int excess = 0;  // of the largest value's exponent over 14
  if constexpr (kScaled) {
    Range<false> whole;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) < job.k) whole.include(held[i]);
    }
    whole.join_cta();
    excess = max(int(__float_as_uint(whole.high) >> 23 & 0xFF) - 127 - 14, 0);
    if (threadIdx.x == 0) at_tile(job.scales, row_at(0), 0) = __int_as_float(127 + excess << 23);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) >= job.k) break;
    Packet<T> values;
#pragma unroll
    for (int at = 0; at < kPacket; ++at) {
      values.at[at] = kScaled ? T(float(held[i].at[at]) * __int_as_float(127 - excess << 23))
                              : T(held[i].at[at]);
    }
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const int row = row_at(j);
      if constexpr (!std::is_same_v<WeightAt, Unweighted>) {
        const float weight = weight_at(j);
#pragma unroll
        for (int at = 0; at < kPacket; ++at) values.at[at] = T(held[i][at] * weight);
      }
      store_if(row >= 0, static_cast<char*>(job.codes) + row * job.codes_pitch + 2 * column_of(i),
               reinterpret_cast<const uint4&>(values));
    }
  }
}

// A CTA for each token. With few choices, more CTAs follow, with a warp for each expert's end.
template <class T, bool kWeighted>
__global__ void __launch_bounds__(kMostThreads)
    scatter_tokens(const __grid_constant__ RowJob params) {
  const Routing& routing = params.routing;
  const Quantization& job = params.job;
  __shared__ int rows[kMostTopk];
  __shared__ FewChoices few;
  const int token = blockIdx.x;
  // The kernel that ranks many choices has itself waited for whatever wrote them and the tokens.
  const bool is_ranked = routing.tokens * routing.topk > kFewChoices;
  if (!is_ranked) wait_for_predecessor();
  if (token >= routing.tokens) {
    few.load(routing);
    const int expert = ((token - routing.tokens) * blockDim.x + threadIdx.x) / 32;
    if (expert >= routing.experts) return;
    const int end = few.count_before(routing, expert + 1, 0);
    if (threadIdx.x % 32 == 0) routing.ends[expert] = end;
    return;
  }

  const bool only_sorts = params.weight_only && params.sources;
  Packet<T> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) < job.k && !only_sorts)
      held[i] = load<T, true>(job, token, column_of(i), kPacket);
  }
  if (is_ranked) wait_for_predecessor();
  place_choices(routing, token, few, rows);
  for (int j = threadIdx.x; params.sources && j < routing.topk; j += blockDim.x) {
    if (rows[j] >= 0) params.sources[rows[j]] = token;
  }
  if (only_sorts) return;
  const auto row_at = [&](int j) { return rows[j]; };
  const auto write = [&](auto weight_at) {
    if (params.weight_only) return copy_row<T>(job, held, routing.topk, row_at, weight_at);
    quantize_row(job, held, routing.topk, row_at, params.sources ? token : -1, weight_at);
  };
  if constexpr (kWeighted) {
    write([&](int j) { return routing.weights[token * routing.topk + j]; });
  } else {
    write(Unweighted{});
  }
}

struct AlreadyGated {
  static __device__ float gate(float value, float) { return value; }
};

// A CTA for each row, or a warp if that is enough. Nothing reads the results for rows that no
// expert has. A map leaves many of those, and only then is it worth the wait to ask.
template <class T, class Formula, bool kPlain = true>
__global__ void __launch_bounds__(kMostThreads) gate_rows(const __grid_constant__ RowJob params) {
  const Routing& routing = params.routing;
  const Quantization& job = params.job;
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  wait_for_predecessor();
  if (row >= (routing.map.data ? routing.ends[routing.experts - 1] : job.m)) return;

  constexpr int kInFlight = sizeof(T) == 2 ? kHeld : 1;  // as many as the registers hold
  Packet<float> held[kHeld];
#pragma unroll
  for (int first = 0; first < kHeld; first += kInFlight) {
    Packed<T> gates[kInFlight] = {}, ups[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = column_of(first + i);
      if (column >= job.k) break;
      gates[i].load(job.x, row * job.x_pitch + column);
      if (kPlain ? !std::is_same_v<Formula, AlreadyGated> : params.gate.gated)
        ups[i].load(job.x, row * job.x_pitch + column + job.k);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      held[first + i] = {};
      if (column_of(first + i) >= job.k) continue;
#pragma unroll
      for (int at = 0; at < kPacket; ++at) {
        const float gate = gates[i][at], up = ups[i][at];
        held[first + i].at[at] =
            kPlain ? Formula::gate(gate, up) : params.gate.template apply<Formula>(gate, up);
      }
    }
  }
  const auto row_at = [&](int) { return row; };
  using Token = std::conditional_t<std::is_same_v<T, float>, __half, T>;
  params.weight_only ? copy_row<Token>(job, held, 1, row_at) : quantize_row(job, held, 1, row_at);
}

struct Combination {
  Routing routing;
  Rows<const void> y;
  Rows<void> out;
  int columns, across;  // CTAs for a token
};

constexpr int kCombineThreads = 128;

// A thread has kBatch loads in flight: of kChoices choices, for each of its packets of the output.
template <class T, int kChoices>
__global__ void __launch_bounds__(kCombineThreads, sizeof(Intermediate<T>) == 2 ? 5 : 3)
    combine_rows(const __grid_constant__ Combination job) {
  constexpr int kPackets = kBatch / kChoices, kSpan = kCombineThreads * kPacket;
  const Routing& routing = job.routing;
  const int token = blockIdx.x / job.across;
  const int column = (blockIdx.x - token * job.across) * kPackets * kSpan + threadIdx.x * kPacket;

  float acc[kPackets][kPacket] = {};
#pragma unroll 1
  for (int first = 0; first < (kPackets == 1 ? routing.topk : 1); first += kChoices) {
    int rows[kChoices];
    float weights[kChoices];
    Packed<Intermediate<T>> values[kChoices][kPackets] = {};
#pragma unroll
    for (int j = 0; j < kChoices; ++j) {
      const int choice = token * routing.topk + min(first + j, routing.topk - 1);
      rows[j] = __ldcg(routing.rows + choice), weights[j] = __ldcg(routing.weights + choice);
      if (routing.weighted_inputs) weights[j] = 1;
      if (first + j >= routing.topk) rows[j] = -1;
    }
    if (first == 0) wait_for_predecessor();  // the GEMM let this start once those were written
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int j = i / kPackets, at = column + i % kPackets * kSpan;
      if (rows[j] < 0 || at >= job.columns) continue;
      values[j][i % kPackets].load(job.y.data, rows[j] * job.y.pitch + at);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int j = i / kPackets, packet = i % kPackets;
      if (rows[j] < 0) continue;
#pragma unroll
      for (int at = 0; at < kPacket; ++at) {
        acc[packet][at] = fmaf(weights[j], values[j][packet][at], acc[packet][at]);
      }
    }
  }
  T* const out = static_cast<T*>(job.out.data) + token * job.out.pitch + column;
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
    Packet<T> result;
#pragma unroll
    for (int at = 0; at < kPacket; ++at) result.at[at] = T(acc[packet][at]);
    store_if(column + packet * kSpan < job.columns, out + packet * kSpan,
             reinterpret_cast<const uint4&>(result));
  }
}

template <class Params>
void start(void (*kernel)(Params), const Launch& launch, const Params& params) {
  launch_dependent(reinterpret_cast<const void*>(kernel), launch, &params);
}

template <class T>
auto gate_kernel(const Gate& gate) {
  auto kernel = gate_rows<T, AlreadyGated>;
  Activations::for_each([&](auto formula, Activation kind) {
    using Formula = decltype(formula);
    if (kind != gate.activation) return;
    kernel = gate.is_plain() ? gate_rows<T, Formula> : gate_rows<T, Formula, false>;
  });
  return kernel;
}

template <class T>
auto scatter_kernel(const Routing& routing) {
  return routing.weighted_inputs ? scatter_tokens<T, true> : scatter_tokens<T, false>;
}

template <class T>
auto combine_kernel(int choices) {
  return choices == 2 ? combine_rows<T, 2> : choices == 4 ? combine_rows<T, 4> : combine_rows<T, 8>;
}

}  // namespace

void scatter(const Routing& routing, const Quantization& job, bool weight_only, int* sources,
             cudaStream_t stream) {
  trace([&] {
    const std::string sorts = "scatter: sort the choices";
    if (weight_only && sources) return sorts;
    return sorts + ", and " + (weight_only ? "copy" : "quantize") + " each token" +
           (sources ? "" : " into its experts' rows");
  });
  const int threads = weight_only && sources ? 256 : cta_threads(job.m, job.k / kPacket, kHeld);
  const int choices = routing.tokens * routing.topk;
  int ctas = routing.tokens;
  if (choices <= kFewChoices) {
    ctas += divide_up(routing.experts, threads / 32);
  } else {
    const dim3 cluster(std::min(divide_up(choices, kRankThreads * kBatch), kLargestCluster));
    start(rank_choices, {cluster, kRankThreads, stream, cluster}, routing);
  }
  start(job.x_type == Float::kBF16 ? scatter_kernel<__nv_bfloat16>(routing)
                                   : scatter_kernel<__half>(routing),
        {ctas, threads, stream}, {routing, job, weight_only, sources});
}

void activate_rows(const Routing& routing, const Gate& gate, const Quantization& job,
                   bool weight_only, cudaStream_t stream) {
  trace([&] {
    const std::string name = name_of(gate.activation);
    if (weight_only) return "gate: " + name;
    return "gate: " + (name.empty() ? "" : name + ", then ") + "quantize";
  });
  // A card starts about one CTA a nanosecond, however little each does.
  const int threads = cta_threads(job.m, job.k / kPacket, kHeld);
  const dim3 cta(threads, threads == 32 && job.m > kFillingCtas ? 8 : 1);
  start(job.x_type == Float::kBF16 ? gate_kernel<__nv_bfloat16>(gate) : gate_kernel<float>(gate),
        {divide_up<int>(job.m, cta.y), cta, stream}, {routing, job, weight_only, nullptr, gate});
}

void combine(const Routing& routing, Rows<const void> y, Rows<void> out, int columns, Float type,
             cudaStream_t stream) {
  trace([] { return "combine: sum each token's rows by the router's weights"; });
  const int choices = routing.topk <= 2 ? 2 : routing.topk <= 4 ? 4 : kBatch;
  const int across = divide_up(columns, kBatch / choices * kCombineThreads * kPacket);
  start(type == Float::kBF16 ? combine_kernel<__nv_bfloat16>(choices)
                             : combine_kernel<__half>(choices),
        {routing.tokens * across, kCombineThreads, stream}, {routing, y, out, columns, across});
}

}  // namespace qgemm::moe
