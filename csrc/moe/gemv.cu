// With one token a GEMM is only the reading of its weights, and each kernel boundary costs as
// much as several megabytes of that. So each of two kernels quantizes its input for itself, and
// then a warp reads two rows of weights at a time, straight into registers:
//
//   kernel  its two rows              sums over           then
//   up      a unit's gate and up      the token           the gated activation
//   down    two neighbouring outputs  all choices' units  the biases
//
// A row is cut into segments of 128 codes. Each has its own factor, which holds both scales and, on
// the way down, the router's weight. Experts that have no gate pair two units on the way up.
#include <cfloat>
#include <cmath>

#include "formats/floats.cuh"
#include "moe/choices.cuh"
#include "moe/gemv.h"
#include "moe/packed.cuh"
#include "plan/raster.h"
#include "plan/tile.h"
#include "quantize/scale.cuh"
#include "sm90/dependent.cuh"
#include "sm90/device.h"
#include "sm90/launch.h"
#include "sm90/pipeline.cuh"
#include "sm90/scan.cuh"

namespace qgemm::moe {
namespace {

using namespace quantize;

constexpr int kThreads = 448, kResidents = 2;  // as many as an SM holds without spills
constexpr int kDepth = 4;                      // loads of each row that a lane has in flight
constexpr int kSegment = kScaleBlock, kLoadBytes = 16;
constexpr int kSegmentLanes = kSegment / kLoadBytes, kWarpSegments = 32 / kSegmentLanes;
constexpr int kBatchSegments = kDepth * kWarpSegments;
constexpr int kSegmentSmem = kSegment + sizeof(float), kMostSmem = 40 * 1024;
constexpr int kMostBatches = 512;  // of a CTA

struct Job {
  Routing routing;
  GroupedGemm grouped;  // on the way up `a` has a row for each token, and else for each choice
  Gate gate;
  Divisor row_segments, pair_batches, choice_pairs;
  int early_bytes;  // of each expert, that a CTA fetches into L2 before it waits
};

// And then the codes of each segment, and the factor of each.
struct Shared {
  int experts[kMostTopk];
  float2 batch_acc[kMostBatches];
};

// The dot products of 16 codes of `tokens` with as many of each row, summed over four lanes.
//
// For mma, those four lanes hold both a row of A and the column of B with the same index. So the
// answers are its result's diagonal, which one lane of the four has. The others get junk.
template <bool kInteger>
__device__ __forceinline__ float2 dot(uint4 first, uint4 second, uint4 tokens) {
  std::conditional_t<kInteger, int, float> acc[4] = {};
  const auto mma = [&](uint2 upper, uint2 lower, uint2 column) {
    if constexpr (kInteger) {
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
          : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y));
    } else {
      asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y));
    }
  };
  mma({first.x, first.y}, {second.x, second.y}, {tokens.x, tokens.y});
  mma({first.z, first.w}, {second.z, second.w}, {tokens.z, tokens.w});
  const bool odd = threadIdx.x / 4 % 2;
  return {float(odd ? acc[1] : acc[0]), float(odd ? acc[3] : acc[2])};
}

__device__ __forceinline__ bool holds_diagonal() { return threadIdx.x % 4 == threadIdx.x % 32 / 8; }

template <class T, bool kInteger, bool kDown>
class Pass {
 public:
  __device__ Pass(const Job& job, Shared& shared, uint8_t* codes)
      : job_(job),
        gemm_(job.grouped.gemm),
        experts_(shared.experts),
        batch_acc_(shared.batch_acc),
        codes_(codes) {}

  // The kernel on the way down starts as the one before issues its last loads. Nothing older can
  // then be running, so it keeps memory busy with its own weights until the hidden units are ready.
  __device__ __forceinline__ void run() {
    if (!kDown) wait_and_hold_successor();
    int expert[1];
    find_experts(job_.routing, first_choice_ + min(int(threadIdx.x), topk_ - 1), 0, expert);
    if (!kDown) quantize_input();
    if (threadIdx.x < topk_) experts_[threadIdx.x] = expert[0];
    __syncthreads();

    const int all_pairs = gemm_.n / 2 * (kDown ? 1 : topk_), warps = blockDim.x / 32;
    const int pairs = (all_pairs + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    const int batches = pairs * job_.pair_batches.value();
    int batch = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (kDown) {
      add_batch(batch, batch < batches, [&] {
        prefetch_experts(expert[0]);
        wait_for_predecessor();
        quantize_input();
        __syncthreads();
      });
      batch += warps;
    }
#pragma unroll 1
    for (; batch < batches; batch += warps) {
      add_batch(batch, true, [&] {
        if (!kDown && batch + warps >= batches) release_successor();
      });
    }
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) finish(pair);
  }

 private:
  // Where a segment's weights lie. It has none if `step` is past the end of a row.
  struct Place {
    int expert, step;
  };

  // On the way down, a pair of rows runs through all choices.
  struct Pair {
    int choice, row;
  };

  __device__ Pair pair_at(int index) const {
    const int pair = blockIdx.x + index * gridDim.x;
    const int choice = kDown ? 0 : job_.choice_pairs.divide(pair);
    return {choice, kDown ? 2 * pair : pair - choice * job_.choice_pairs.value()};
  }

  __device__ bool served(int choice) const { return experts_[choice] < job_.routing.experts; }
  // The router's, if this is the pass that it applies to.
  __device__ float weight_of(int choice) const {
    const float weight = job_.routing.weights[first_choice_ + choice];
    return job_.routing.weighted_inputs == kDown ? 1 : weight;
  }
  __device__ float* factors() const {
    return reinterpret_cast<float*>(codes_ + segments_ * kSegment);
  }
  __device__ int second_row(int row) const { return row + (kDown ? 1 : gemm_.n / 2); }

  // What lies past a row's end, or belongs to no expert, becomes zero.
  __device__ __forceinline__ void quantize_input() const {
    using Input = std::conditional_t<kDown, Intermediate<T>, T>;
    constexpr int kPackets = kSegment / kPacket, kHeld = (kDown ? 4 : 8) / sizeof(Input);
    constexpr ScaleRule kRule{0, kInteger ? 127 : 448, 0, FLT_MIN, false, false};
    const Input* const input = static_cast<const Input*>(gemm_.a.data);

#pragma unroll 1
    for (int done = 0; done < segments_ * kPackets; done += kHeld * blockDim.x) {
      uint4 held[kHeld][sizeof(Input) / 2];
      float weights[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int packet = done + i * blockDim.x + threadIdx.x, segment = packet / kPackets;
        const int choice = kDown ? job_.row_segments.divide(segment) : 0;
        const int column = (packet - choice * job_.row_segments.value() * kPackets) * kPacket;
        const bool live = segment < segments_ && (!kDown || served(choice));
        const Input* const from = input + (kDown ? first_choice_ + choice : token_) * gemm_.a.pitch;
#pragma unroll
        for (int j = 0; j < sizeof(Input) / 2; ++j) {
          held[i][j] = live && column < gemm_.k
                           ? __ldcg(reinterpret_cast<const uint4*>(from + column) + j)
                           : uint4{};
        }
        weights[i] = !kDown ? 1 : live ? weight_of(choice) : 0;
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int packet = done + i * blockDim.x + threadIdx.x;
        if (packet - lane_ >= segments_ * kPackets) break;
        const auto& values = reinterpret_cast<const Packet<Input>&>(held[i]);
        Range<false> range;
        range.include(values);
        range.join_lanes(kPackets);
        const float scale = symmetric_scale(kRule, range.high, INFINITY);
        const uint2 codes = encode_by_reciprocal(values, scale, kInteger);
        if (packet >= segments_ * kPackets) continue;
        reinterpret_cast<uint2*>(codes_)[packet] = codes;
        if (packet % kPackets == 0) factors()[packet / kPackets] = scale * weights[i];
      }
    }
  }

  // On the way up, all segments are those of one `choice`.
  __device__ __forceinline__ Place place_of(int segment, int choice) const {
    if (kDown) choice = job_.row_segments.divide(min(segment, segments_ - 1));
    const int step = kDown ? segment - choice * job_.row_segments.value() : segment;
    return {experts_[choice], served(choice) ? step : job_.row_segments.value()};
  }

  __device__ __forceinline__ float weight_scale(Place place, int row) const {
    if (place.step >= job_.row_segments.value()) return 0;
    const BlockScales& blocks = gemm_.channel_blocks;
    const Vector<float>& rows = gemm_.epilogue.channel_scale;
    return blocks.data
               ? blocks.data[place.expert * blocks.group_stride +
                             row / kScaleBlock * blocks.stride + place.step * blocks.k_stride]
               : rows.data[place.expert * rows.group_stride + row * rows.stride];
  }

  // The lanes that share a segment have as many scales to load as they are, and take one each.
  template <class Meanwhile>
  __device__ __forceinline__ void add_batch(int batch, bool exists, Meanwhile meanwhile) const {
    static_assert(2 * kDepth == kSegmentLanes);
    const int index = job_.pair_batches.divide(batch), turn = lane_ % kSegmentLanes;
    const auto [choice, row] = pair_at(index);
    const int first = exists ? (batch - index * job_.pair_batches.value()) * kBatchSegments +
                                   lane_ / kSegmentLanes
                             : segments_;
    const int own = first + turn / 2 * kWarpSegments;
    float factor = weight_scale(place_of(own, choice), turn % 2 ? second_row(row) : row);

    const uint8_t* const codes = static_cast<const uint8_t*>(gemm_.b.data) + row * gemm_.b.pitch;
    const int64_t apart = second_row(0) * gemm_.b.pitch;
    uint4 weights[kDepth][2] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Place place = place_of(first + i * kWarpSegments, choice);
      const int column = place.step * kSegment + turn * kLoadBytes;
      const uint8_t* const from = codes + place.expert * job_.grouped.weights_stride + column;
      if (column >= gemm_.k) continue;
      weights[i][0] = __ldcs(reinterpret_cast<const uint4*>(from));
      weights[i][1] = __ldcs(reinterpret_cast<const uint4*>(from + apart));
    }
    meanwhile();

    float2 acc{};
    factor *= factors()[min(own, segments_ - 1)];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int segment = min(first + i * kWarpSegments, segments_ - 1);
      const uint4 tokens = reinterpret_cast<const uint4*>(codes_)[segment * kSegmentLanes + turn];
      const float2 partials = dot<kInteger>(weights[i][0], weights[i][1], tokens);
      acc.x = fmaf(partials.x, __shfl_sync(~0u, factor, 2 * i, kSegmentLanes), acc.x);
      acc.y = fmaf(partials.y, __shfl_sync(~0u, factor, 2 * i + 1, kSegmentLanes), acc.y);
    }
    if (!holds_diagonal()) acc = {};
    acc = {sum_over_warp(acc.x), sum_over_warp(acc.y)};
    if (exists && lane_ == 0) batch_acc_[batch] = acc;
  }

  __device__ __forceinline__ float bias_of(int choice, int row) const {
    const Vector<void>& bias = gemm_.epilogue.bias;
    return read_float(bias.data, experts_[choice] * bias.group_stride + row * bias.stride,
                      gemm_.epilogue.bias_type);
  }

  __device__ __forceinline__ void finish(int index) const {
    const auto [choice, row] = pair_at(index);
    const int batches = job_.pair_batches.value();
    float2 acc{};
    for (int i = index * batches; i < (index + 1) * batches; ++i) {
      acc.x += batch_acc_[i].x, acc.y += batch_acc_[i].y;
    }
    if (!kDown && job_.routing.weighted_inputs)
      acc.x *= weight_of(choice), acc.y *= weight_of(choice);
    for (int j = choice; gemm_.epilogue.bias.data && j < (kDown ? topk_ : choice + 1); ++j) {
      if (!served(j)) continue;
      const float weight = kDown ? weight_of(j) : 1;
      acc.x = fmaf(weight, bias_of(j, row), acc.x);
      acc.y = fmaf(weight, bias_of(j, second_row(row)), acc.y);
    }
    using Output = std::conditional_t<kDown, T, Intermediate<T>>;
    Output* const out = static_cast<Output*>(gemm_.out.data) +
                        (kDown ? token_ : first_choice_ + choice) * gemm_.out.pitch + row;
    if (kDown) {
      out[0] = Output(acc.x), out[1] = Output(acc.y);
    } else {
#pragma unroll 1
      for (int i = 0; i < (job_.gate.gated ? 1 : 2); ++i) {
        out[i * second_row(0)] = Output(job_.gate(i ? acc.y : acc.x, acc.y));
      }
    }
  }

  // A thread for each choice.
  __device__ __forceinline__ void prefetch_experts(int64_t expert) const {
    if (threadIdx.x >= topk_ || expert >= job_.routing.experts || !job_.early_bytes) return;
    const uint8_t* const weights =
        static_cast<const uint8_t*>(gemm_.b.data) + expert * job_.grouped.weights_stride;
    prefetch_to_l2(weights + blockIdx.x * job_.early_bytes, job_.early_bytes);
  }

  const Job& job_;
  const Gemm& gemm_;
  int* const experts_;
  float2* const batch_acc_;
  uint8_t* const codes_;
  const int lane_ = threadIdx.x % 32, token_ = blockIdx.y;
  const int topk_ = job_.routing.topk, first_choice_ = token_ * topk_;
  const int segments_ = job_.row_segments.value() * (kDown ? topk_ : 1);
};

template <class T, bool kInteger, bool kDown>
__global__ void __launch_bounds__(kThreads, kResidents) moe_gemv(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  extern __shared__ __align__(16) uint8_t codes[];
  Pass<T, kInteger, kDown>(job, shared, codes).run();
}

template <bool kDown>
void start(const Layer& layer, Rows<const void> input, Rows<void> output, int sms,
           cudaStream_t stream) {
  constexpr int64_t kEarlyBytes = 16 << 20;
  const Routing& routing = layer.routing;
  GroupedGemm grouped = kDown ? layer.w2 : layer.w13;
  Gemm& gemm = grouped.gemm;
  gemm.a = input, gemm.out = output;
  const int row_segments = divide_up(gemm.k, kSegment);
  const int segments = row_segments * (kDown ? routing.topk : 1);
  const int pair_batches = divide_up(segments, kBatchSegments);
  const int pairs = gemm.n / 2 * (kDown ? 1 : routing.topk);
  const int ctas =
      std::max(kResidents * sms / routing.tokens, divide_up(pairs, kMostBatches / pair_batches));
  const int64_t early =
      std::min(gemm.n / 2 * gemm.b.pitch, kEarlyBytes / (routing.tokens * routing.topk));
  const Job job{routing,
                grouped,
                layer.gate,
                Divisor(row_segments),
                Divisor(pair_batches),
                Divisor(gemm.n / 2),
                int(early / ctas / kSegment * kSegment)};

  const bool integer = gemm.operands == Operands::kInt8;
  const auto kernel =
      gemm.output == Float::kBF16
          ? (integer ? moe_gemv<__nv_bfloat16, true, kDown> : moe_gemv<__nv_bfloat16, false, kDown>)
          : (integer ? moe_gemv<__half, true, kDown> : moe_gemv<__half, false, kDown>);
  const dim3 grid(ctas, routing.tokens);
  launch_dependent(reinterpret_cast<const void*>(kernel),
                   {grid, kThreads, stream, {1, 1, 1}, segments * kSegmentSmem}, &job);
}

}  // namespace

double repeated_choices(const Routing& routing) {
  const double all = routing.all_experts(), choices = routing.tokens * routing.topk;
  const double distinct =
      all * (1 - std::pow(std::max(1 - routing.topk / all, 0.0), routing.tokens));
  return (choices - distinct) * routing.experts / all;
}

bool suits_gemv(const Layer& layer) {
  constexpr int kMostTokens = 4;
  constexpr double kSparedBytes = 18e6;  // as long to read as the other layer's extra kernels take
  const Routing& routing = layer.routing;
  if (routing.tokens > kMostTokens || layer.w13.gemm.mixed.decoder != kNoDecoder) return false;
  const int hidden = layer.w13.gemm.k, inner = layer.w2.gemm.k;
  const int segments =
      std::max(divide_up(hidden, kSegment), routing.topk * divide_up(inner, kSegment));
  if ((hidden | inner) % kLoadBytes || segments * kSegmentSmem > kMostSmem) return false;
  const double expert_bytes = double(hidden) * (layer.w13.gemm.n + inner);
  return repeated_choices(routing) * expert_bytes <= kSparedBytes;
}

void run_gemv(const Layer& layer, void* hidden, cudaStream_t stream) {
  const int inner = layer.w2.gemm.k, sms = current_context().device.sms();
  trace([&] { return "moe_gemv, up: quantize, multiply, then " + name_of(layer.gate.activation); });
  trace([] { return "moe_gemv, down: quantize, multiply, and sum by the router's weights"; });
  start<false>(layer, layer.x, {hidden, inner}, sms, stream);
  start<true>(layer, {hidden, inner}, layer.out, sms, stream);
}

}  // namespace qgemm::moe
