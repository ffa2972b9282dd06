// gemv.cu's two kernels, for prepacked weights and 16-bit tokens. A warp reads a batch of 16 rows
// straight into registers, and decodes them there for mma:
//
//   kernel  its 16 rows                     sums over           then
//   up      8 units' gates, and their ups   the token           the gated activation
//   down    neighbouring outputs            all choices' units  the biases
//
// A lane takes whole runs of 16 bytes, which hold values in their own order. That is not the order
// of mma's K, but the lane's tokens are in the same one.
#include "formats/floats.cuh"
#include "formats/scales.cuh"
#include "formats/select.cuh"
#include "moe/choices.cuh"
#include "moe/gemv.h"
#include "moe/mixed_gemv.h"
#include "moe/packed.cuh"
#include "plan/raster.h"
#include "quantize/scale.cuh"
#include "sm90/dependent.cuh"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm::moe {
namespace {

using namespace quantize;

constexpr int kThreads = 448, kResidents = 2;
constexpr int kRows = 16, kRunBytes = 16, kSegmentBytes = 4 * kRunBytes;  // a quad's runs
constexpr int kMostBatches = 160;                                         // of a CTA
constexpr int kMostSmem = 36 * 1024;

// The segments of each row that a warp has in flight: as many as its registers hold.
QGEMM_PORTABLE constexpr int depth_of(Element element) {
  return element == Element::kUint4 || element == Element::kE2M1 ? 3 : 4;
}
QGEMM_PORTABLE constexpr int segment_values(Element element) {
  return 8 * kSegmentBytes / bits_of(element);
}

struct Job {
  Routing routing;
  GroupedGemm grouped;  // on the way up `a` has a row for each token, and else for each choice
  Gate gate;
  Divisor row_segments, row_batches, strip_batches, choice_strips;
  int batch_segments, span_shift;
};

// And then the values of each segment, and the factor of each.
struct Shared {
  int experts[kMostTopk];
  float2 sums[kMostBatches][kRows / 2];  // of rows i and i + 8
};

template <class T>
__device__ __forceinline__ void mma(float (&acc)[4], const uint32_t (&a)[4], uint2 b) {
#define QGEMM_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (Pair<T>::kHalf) {
    QGEMM_MMA("f16");
  } else {
    QGEMM_MMA("bf16");
  }
#undef QGEMM_MMA
}

// The record of one run in each of a lane's rows, as a decoder takes it.
template <class T, Element kElement>
struct RunScales {
  const uint32_t (&words)[2][2];  // of each row: one that starts with the scale, and the zero point
  ScaleType type;
  Pair<T> early;

  __device__ __forceinline__ Pair<T> pair(int) const {
    Pair<T> scales;
    with_scale_type<T, kElement>(type, [&](auto field, auto pair) {
      constexpr uint32_t kMask = sizeof(field) == 1 ? 0xFF : ~0u;
      scales = pair(words[0][0] & kMask, words[1][0] & kMask);
    });
    return Pair<T>::kHalf ? scales : scales * early;
  }
  __device__ __forceinline__ uint32_t zero_points(int) const {
    return lows(words[0][1], words[1][1]);
  }
  __device__ __forceinline__ uint32_t word(int, int row) const { return words[row][0]; }
  __device__ __forceinline__ Pair<T> factors() const { return early; }
};

template <class T, int kDecoder, bool kDown>
class Pass {
  using Decoder = DecoderAt<kDecoder, T>;
  using Input = std::conditional_t<kDown, Intermediate<T>, T>;
  static constexpr Element kElement = kDecoders[kDecoder].element;
  static constexpr bool kNvfp4 = kElement == Element::kE2M1 && kDecoders[kDecoder].span == 64;
  static constexpr int kDepth = depth_of(kElement), kSegment = segment_values(kElement);
  static constexpr int kPackets = kSegment / kPacket, kRunPackets = kPackets / 4;

 public:
  __device__ Pass(const Job& job, Shared& shared, uint4* values)
      : job_(job), gemm_(job.grouped.gemm), shared_(shared), values_(values) {}

  // Nothing older than the kernel on the way up can be running once that on the way down starts.
  __device__ __forceinline__ void run() {
    if (!kDown) wait_and_hold_successor();
    int expert[1];
    find_experts(job_.routing, first_choice_ + min(int(threadIdx.x), topk_ - 1), 0, expert);
    if (!kDown) load_input();
    if (threadIdx.x < topk_) shared_.experts[threadIdx.x] = expert[0];
    __syncthreads();

    const int all_strips = job_.choice_strips.value() * (kDown ? 1 : topk_), warps = kThreads / 32;
    const int strips = (all_strips + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    const int batches = strips * job_.strip_batches.value();
    int batch = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (kDown) {
      add_batch(batch, batch < batches, [&] {
        wait_for_predecessor();
        load_input();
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
    for (int i = threadIdx.x; i < strips * kRows / 2; i += kThreads) finish(i / 8, i % 8);
  }

 private:
  struct Strip {
    int choice, row;  // on the way down it runs through all choices
  };

  __device__ Strip strip_at(int index) const {
    const int strip = blockIdx.x + index * gridDim.x;
    if (kDown) return {0, strip * kRows};
    const int choice = job_.choice_strips.divide(strip);
    return {choice, (strip - choice * job_.choice_strips.value()) * kRows / 2};
  }

  __device__ bool served(int choice) const {
    return shared_.experts[choice] < job_.routing.experts;
  }
  __device__ float* factors() const {
    return reinterpret_cast<float*>(values_ + segments_ * kPackets);
  }
  // The last strip on the way down may have only 8 rows.
  __device__ int second_row(int row) const {
    return kDown ? min(row + 8, gemm_.n - 1) : row + gemm_.n / 2;
  }

  // What lies past a row's end, or belongs to no expert, becomes zero. Packet i of a segment's four
  // runs lie side by side, so that a quad reads them without a conflict.
  __device__ __forceinline__ void load_input() const {
    constexpr int kHeld = kDown ? 1 : 2;
#pragma unroll 1
    for (int done = 0; done < segments_ * kPackets; done += kHeld * kThreads) {
      Packed<Input> held[kHeld] = {};
      float factor = 1;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int packet = done + i * kThreads + threadIdx.x, segment = packet / kPackets;
        const int choice = kDown ? job_.row_segments.divide(segment) : 0;
        const int column = (packet - choice * job_.row_segments.value() * kPackets) * kPacket;
        if (segment >= segments_ || column >= gemm_.k || (kDown && !served(choice))) continue;
        held[i].load(gemm_.a.data,
                     (kDown ? first_choice_ + choice : token_) * gemm_.a.pitch + column);
        if (kDown && !job_.routing.weighted_inputs)
          factor = job_.routing.weights[first_choice_ + choice];
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int packet = done + i * kThreads + threadIdx.x, own = packet % kPackets;
        const uint4 values = narrow(held[i], factor);
        if (packet >= segments_ * kPackets) continue;
        values_[packet - own + own % kRunPackets * 4 + own / kRunPackets] = values;
        if (kDown && own == 0) factors()[packet / kPackets] = factor;
      }
    }
  }

  // Float32 units that are too large for float16 give a power of two to their segment's `factor`.
  __device__ __forceinline__ uint4 narrow(const Packed<Input>& held, float& factor) const {
    if constexpr (sizeof(Input) == 2) {
      return held.words[0];
    } else {
      const auto& wide = reinterpret_cast<const Packet<float>&>(held);
      Range<false> range;
      range.include(wide);
      range.join_lanes(kPackets);
      const int excess = max(int(__float_as_uint(range.high) >> 23 & 0xFF) - 127 - 14, 0);
      factor *= __int_as_float(127 + excess << 23);
      Packet<T> values;
#pragma unroll
      for (int i = 0; i < kPacket; ++i)
        values.at[i] = T(wide[i] * __int_as_float(127 - excess << 23));
      return reinterpret_cast<const uint4&>(values);
    }
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_batch(int batch, bool exists, Meanwhile meanwhile) const {
    const int index = job_.strip_batches.divide(batch), quarter = lane_ % 4;
    const int within = batch - index * job_.strip_batches.value();
    const Strip strip = strip_at(exists ? index : 0);
    const int choice = kDown ? job_.row_batches.divide(within) : strip.choice;
    const int first = (within - kDown * choice * job_.row_batches.value()) * job_.batch_segments;
    const bool live = exists && served(choice);
    const int count = live ? min(job_.batch_segments, job_.row_segments.value() - first) : 0;
    const int64_t expert = live ? shared_.experts[choice] : 0;
    const int rows[2] = {strip.row + lane_ / 4, second_row(strip.row + lane_ / 4)};

    const ScaleRecords& records = gemm_.mixed.scales;
    const Vector<float>& channels = gemm_.epilogue.channel_scale;
    uint4 codes[kDepth][2] = {};
    uint32_t words[kDepth][2][2] = {};
    float channel_scales[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint8_t* const from = static_cast<const uint8_t*>(gemm_.b.data) +
                                  expert * job_.grouped.weights_stride + rows[row] * gemm_.b.pitch;
      const uint8_t* const own =
          static_cast<const uint8_t*>(records.data) +
          (expert * records.rows * records.pitch + rows[row]) * records.record_bytes;
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int run = 4 * (first + i) + quarter;
        if (i >= count || run * kRunBytes >= gemm_.mixed.row_bytes) continue;
        codes[i][row] = __ldcs(reinterpret_cast<const uint4*>(from) + run);
        const uint8_t* const record =
            own + (run * (kSegment / 4) >> job_.span_shift) * records.pitch * records.record_bytes;
        words[i][row][0] = __ldg(reinterpret_cast<const uint32_t*>(uintptr_t(record) & ~3ull));
        if (kElement == Element::kUint4) words[i][row][1] = record[records.record_bytes / 2];
      }
      if (live) {
        channel_scales[row] =
            channels.data[expert * channels.group_stride + rows[row] * channels.stride];
      }
    }
    meanwhile();

    const ChannelFactors<Decoder::kExponent> split[2] = {
        ChannelFactors<Decoder::kExponent>(channel_scales[0]),
        ChannelFactors<Decoder::kExponent>(channel_scales[1])};
    const Pair<T> early{
        highs(__float_as_uint(split[0].of_weights), __float_as_uint(split[1].of_weights))};
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i >= count) break;
      // NVFP4's records have the scales of an odd run one byte on.
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        words[i][row][0] >>= 8 * (kNvfp4 ? quarter % 2 : rows[row] * records.record_bytes % 4);
      }
      Decoder decoder;
      decoder.take(RunScales<T, kElement>{words[i], records.type, early}, 0);
      const int segment = kDown * choice * job_.row_segments.value() + first + i;
      float acc[4] = {};
#pragma unroll
      for (int j = 0; j < kRunPackets; ++j) {
        const auto pair = [&](int row, uint32_t uint4::* word) {
          return decoder.decode(codes[i][row].*word, row, 0, j);
        };
        const uint4 tokens = values_[segment * kPackets + 4 * j + quarter];
        mma<T>(acc,
               {pair(0, &uint4::x), pair(1, &uint4::x), pair(0, &uint4::y), pair(1, &uint4::y)},
               {tokens.x, tokens.y});
        mma<T>(acc,
               {pair(0, &uint4::z), pair(1, &uint4::z), pair(0, &uint4::w), pair(1, &uint4::w)},
               {tokens.z, tokens.w});
      }
      const float factor = kDown ? factors()[segment] : 1;
      sums = {fmaf(acc[0], factor, sums.x), fmaf(acc[2], factor, sums.y)};
    }
    const auto restored = [&](float sum, int row) {
      return Pair<T>::kHalf
                 ? sum * __int_as_float(127 - Decoder::kExponent << 23) * channel_scales[row]
                 : sum * split[row].of_sum * split[row].last;
    };
    if (exists && quarter == 0) {
      shared_.sums[batch][lane_ / 4] = {restored(sums.x, 0), restored(sums.y, 1)};
    }
  }

  __device__ __forceinline__ float bias_of(int choice, int row) const {
    const Vector<void>& bias = gemm_.epilogue.bias;
    return read_float(bias.data, shared_.experts[choice] * bias.group_stride + row * bias.stride,
                      gemm_.epilogue.bias_type);
  }

  __device__ __forceinline__ void finish(int index, int place) const {
    const Strip strip = strip_at(index);
    const int batches = job_.strip_batches.value(), row = strip.row + place;
    float2 acc{};
    for (int i = index * batches; i < (index + 1) * batches; ++i) {
      acc.x += shared_.sums[i][place].x, acc.y += shared_.sums[i][place].y;
    }
    const bool weighted_inputs = job_.routing.weighted_inputs;
    if (!kDown && weighted_inputs) {
      const float weight = job_.routing.weights[first_choice_ + strip.choice];
      acc.x *= weight, acc.y *= weight;
    }
    const int end = kDown ? topk_ : strip.choice + 1;
    for (int j = strip.choice; gemm_.epilogue.bias.data && j < end; ++j) {
      if (!served(j)) continue;
      const float weight = kDown && !weighted_inputs ? job_.routing.weights[first_choice_ + j] : 1;
      acc.x = fmaf(weight, bias_of(j, row), acc.x);
      acc.y = fmaf(weight, bias_of(j, second_row(row)), acc.y);
    }
    using Output = std::conditional_t<kDown, T, Intermediate<T>>;
    Output* const out = static_cast<Output*>(gemm_.out.data) +
                        (kDown ? token_ : first_choice_ + strip.choice) * gemm_.out.pitch + row;
    *out = Output(kDown ? acc.x : job_.gate(acc.x, acc.y));
    if (kDown && row + 8 < gemm_.n) out[8] = Output(acc.y);
  }

  const Job& job_;
  const Gemm& gemm_;
  Shared& shared_;
  uint4* const values_;
  const int lane_ = threadIdx.x % 32, token_ = blockIdx.y;
  const int topk_ = job_.routing.topk, first_choice_ = token_ * topk_;
  const int segments_ = job_.row_segments.value() * (kDown ? topk_ : 1);
};

template <class T, int kDecoder, bool kDown>
__global__ void __launch_bounds__(kThreads, kResidents)
    moe_mixed_gemv(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  extern __shared__ uint4 values[];
  Pass<T, kDecoder, kDown>(job, shared, values).run();
}

// A run has one record, so an element's decoder for groups of 32 serves longer ones too.
template <class T, bool kDown, int kDecoder = 0>
const void* kernel_for(int decoder) {
  if constexpr (kDecoder == kDecoderCount) {
    return nullptr;
  } else {
    constexpr DecoderSpec kSpec = kDecoders[kDecoder];
    if constexpr (!kSpec.fp8_tokens) {
      constexpr int kOwn =
          kSpec.element == Element::kE2M1 ? kDecoder : decoder_for(kSpec.element, false, 32);
      if (decoder == kDecoder) return reinterpret_cast<const void*>(moe_mixed_gemv<T, kOwn, kDown>);
    }
    return kernel_for<T, kDown, kDecoder + 1>(decoder);
  }
}

// How one kernel cuts up its rows.
struct Cuts {
  int row_segments, row_batches, strip_batches, smem_bytes;

  Cuts(const Gemm& gemm, int choices) {
    const Element element = kDecoders[gemm.mixed.decoder].element;
    row_segments = divide_up(gemm.k, segment_values(element));
    row_batches = divide_up(row_segments, depth_of(element));
    strip_batches = row_batches * choices;
    smem_bytes = choices * row_segments * (2 * segment_values(element) + sizeof(float));
  }

  bool fit() const { return strip_batches <= kMostBatches && smem_bytes <= kMostSmem; }
};

template <bool kDown>
void start(const Layer& layer, Rows<const void> input, Rows<void> output, int sms,
           cudaStream_t stream) {
  const Routing& routing = layer.routing;
  GroupedGemm grouped = kDown ? layer.w2 : layer.w13;
  Gemm& gemm = grouped.gemm;
  gemm.a = input, gemm.out = output;
  const Cuts cuts(gemm, kDown ? routing.topk : 1);
  const int choice_strips = divide_up(gemm.n, kRows);
  const int strips = choice_strips * (kDown ? 1 : routing.topk);
  const int room = std::max(kResidents * sms / routing.tokens, 1);
  const int ctas =
      divide_up(strips, std::min(divide_up(strips, room), kMostBatches / cuts.strip_batches));
  const Job job{routing,
                grouped,
                layer.gate,
                Divisor(cuts.row_segments),
                Divisor(cuts.row_batches),
                Divisor(cuts.strip_batches),
                Divisor(choice_strips),
                divide_up(cuts.row_segments, cuts.row_batches),
                __builtin_ctzll(gemm.mixed.scales.span)};
  const int decoder = gemm.mixed.decoder;
  launch_dependent(gemm.output == Float::kBF16 ? kernel_for<__nv_bfloat16, kDown>(decoder)
                                               : kernel_for<__half, kDown>(decoder),
                   {dim3(ctas, routing.tokens), kThreads, stream, {1, 1, 1}, cuts.smem_bytes},
                   &job);
}

}  // namespace

bool suits_mixed_gemv(const Layer& layer) {
  constexpr int kMostTokens = 8;
  constexpr double kSparedBytes = 30e6;  // as in suits_gemv
  const Gemm &up = layer.w13.gemm, &down = layer.w2.gemm;
  const Routing& routing = layer.routing;
  if (up.mixed.decoder == kNoDecoder || is_fp8(up.operands) || layer.w13_stored.data) return false;
  if (!layer.gate.gated || !Cuts(up, 1).fit() || !Cuts(down, routing.topk).fit()) return false;
  const double expert_bytes =
      double(up.n) * up.mixed.row_bytes + double(down.n) * down.mixed.row_bytes;
  return routing.tokens <= kMostTokens && repeated_choices(routing) * expert_bytes <= kSparedBytes;
}

void run_mixed_gemv(const Layer& layer, void* hidden, cudaStream_t stream) {
  const int inner = layer.w2.gemm.k, sms = current_context().device.sms();
  trace([&] { return "moe_gemv, up: decode, multiply, then " + name_of(layer.gate.activation); });
  trace([] { return "moe_gemv, down: decode, multiply, and sum by the router's weights"; });
  start<false>(layer, layer.x, {hidden, inner}, sms, stream);
  start<true>(layer, {hidden, inner}, layer.out, sms, stream);
}

}  // namespace qgemm::moe
