// The mainloop for weights that the tensor cores cannot read. They are wgmma's 64 rows, which it
// takes from registers: a consumer decodes those of one batch of wgmmas while the batch before is
// multiplied. formats/decoders.h gives the layout of the weights.
#pragma once

#include "formats/select.cuh"
#include "gemm/mainloop/group_scales.cuh"
#include "gemm/mainloop/high_part.cuh"
#include "gemm/mainloop/narrowest.cuh"

namespace qgemm {

template <class TileShape, class Loader>
struct MixedInput : Loader {
  using Shape = TileShape;
  using Loads = MixedLoads<typename Loader::Loads>;
  static constexpr bool kHasIdleTime = true;

  struct Storage {
    __device__ void init() {}
  };

  template <class C>
  static __device__ __forceinline__ void prefetch(const typename C::Params& params) {
    Loader::template prefetch<C>(params);
    cute::prefetch_tma_descriptor(&params.maps.scales);
  }

  // A dense kernel's consumers start with the channels' scales, so those come to L2 early too.
  template <class C>
  static __device__ __forceinline__ void assist(const Cta<C>& cta) {
    if constexpr (!C::kGrouped) {
      if (cta.warp != kSpareWarp) {
        const Gemm& gemm = cta.params.gemm;
        const Vector<float>& scales = gemm.epilogue.channel_scale;
        const int first = cta.scheduler.origin_of(cta, cta.first_tile()).channel;
        const int channel = min(first + cta.lane * C::kChannels / 32, gemm.n - 1);
        return prefetch_to_l2(scales.data + channel * scales.stride);
      }
    }
    Loader::assist(cta);
  }

  template <class C>
  class Consumer {
    static_assert(C::kMmaTiles == 1 && C::kConsumers == 1);
    static constexpr bool kBf16 = C::kOperands == Operands::kBF16, kFp8 = is_fp8(C::kOperands);
    using T = std::conditional_t<kBf16, __nv_bfloat16, __half>;
    using Value =
        std::conditional_t<kFp8, cutlass::float_e4m3_t,
                           std::conditional_t<kBf16, cutlass::bfloat16_t, cutlass::half_t>>;
    using Decoder = DecoderAt<C::kDecoderIndex, T>;

    // A batch is a panel's four wgmmas, or two if a stage has only one panel. A thread has kWords
    // words of each of its rows in a panel, and a quad's four span kWordK values.
    static constexpr int kBatch = C::kDepth > 1 ? 4 : 2, kBatches = 4 * C::kDepth / kBatch;
    static constexpr int kWords = 8 / Decoder::kRegisters, kWordK = C::kStepK / C::kDepth / kWords;
    static constexpr int kBatchWords = kWords * kBatch / 4;
    static constexpr int kRecordK = kDecoders[C::kDecoderIndex].span;
    using Words = uint32_t[C::kDepth * kWords][2];
    using Fragments = uint32_t[kBatch][4];

   public:
    __device__ explicit Consumer(const Cta<C>& cta) : cta_(cta), stages_(cta), scales_(cta) {
      tokens_ = warp_uniform(tile_handle(token_tile(cta, 0)));
      // Where the lane's row starts for ldmatrix, under TMA's swizzle.
      const uint32_t at = (cta.strip_row(0) + cta.lane % 16) * C::kWeightBytes + cta.lane / 16 * 16;
      const uint32_t swizzled = at ^ at / 128 % (C::kWeightBytes / 16) * 16;
      weights_ = warp_uniform(shared_address(weight_tile(cta, 0)) + swizzled, cta.lane);
    }

    // Takes what it can of the scale at `channel_scales[0]`, and of that 8 on, and leaves the rest.
    __device__ __forceinline__ void share(float* channel_scales) {
      const ChannelFactors<Decoder::kExponent> first(channel_scales[0]), second(channel_scales[8]);
      scales_.multiply_by(
          {highs(__float_as_uint(first.of_weights), __float_as_uint(second.of_weights))});
      of_sums_ = {highs(__float_as_uint(first.of_sum), __float_as_uint(second.of_sum))};
      __syncwarp();
      if (cta_.lane % 4 == 0) channel_scales[0] = first.last, channel_scales[8] = second.last;
      __syncwarp();
    }

    template <class Meanwhile>
    __device__ __forceinline__ void run(float (&acc)[C::kAccumulators], int, Meanwhile meanwhile) {
      with_narrowest(cta_, stages_, acc, [&](auto& own) {
        in_promoted_runs(cta_, own, meanwhile, [&](int steps, bool add, bool, auto beside) {
          run_steps(own, steps, add, beside);
        });
      });
      if constexpr (!kBf16 || Decoder::kExponent < 0) {
        const float whole = __int_as_float(127 - Decoder::kExponent << 23);
        const float factors[2] = {kBf16 ? __uint_as_float(of_sums_.bits << 16) : whole,
                                  kBf16 ? __uint_as_float(of_sums_.bits & 0xFFFF0000) : whole};
#pragma unroll
        for (int i = 0; i < C::kAccumulators; ++i) acc[i] *= factors[i / 2 % 2];
      }
    }

   private:
    template <int kCount, class Beside>
    __device__ __forceinline__ void run_steps(float (&acc)[kCount], int steps, bool add,
                                              Beside beside) {
      // Left to the first wgmma, this would keep the last tile's sums alive through its epilogue.
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = add ? acc[i] : 0.0f;
      pin_registers(acc);
      Fragments fragments[2];  // wgmma reads them until it ends, so batches take turns
      int running = -1, step = 0;
#pragma unroll 1
      do {
        stages_.wait_for_next();
        const int stage = stages_.take_next();
        if (Loader::gathers(cta_)) fence_async_proxy();
        Words words;
        load_words(words, stage, 0);
        scales_.open(stage);
#pragma unroll
        for (int batch = 0; batch < kBatches; ++batch) {
          if (batch + 1 < kBatches) load_words(words, stage, batch + 1);
          decode(words, batch, fragments[batch % 2]);
          const int first = batch * kBatch,
                    offset = first / 4 * C::kTokens * kStep + first % 4 * 32;
          RegisterWgmma<Value, 2 * kCount>::start(
              acc, fragments[batch % 2], tokens_ + stage * (C::kStageBytes / 16) + offset / 16);
          cute::warpgroup_wait<1>();
          if (batch == 0) stages_.release(running, running >= 0);
        }
        running = stage;
        beside(step, steps - 1 - step);
      } while (++step < steps);
      cute::warpgroup_wait<0>();
      stages_.release(running);
      pin_registers(acc);
    }

    // Two words of each row at a time, which may be those of two batches.
    __device__ __forceinline__ void load_words(Words& words, int stage, int batch) const {
      const uint32_t row = weights_ + stage * C::kStageBytes;
#pragma unroll
      for (int i = batch * kBatchWords; i < (batch + 1) * kBatchWords; ++i) {
        if (i % 2) continue;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i][0]), "=r"(words[i][1]), "=r"(words[i + 1][0]),
                       "=r"(words[i + 1][1])
                     : "r"(row ^ i * 16));
      }
    }

    __device__ __forceinline__ void decode(const Words& words, int batch, Fragments& to) {
#pragma unroll
      for (int j = 0; j < kBatchWords; ++j) {
        const int word = batch * kBatchWords + j, k = word * kWordK;
        if (k % kRecordK == 0) decoder_.take(scales_, k / kRecordK);
#pragma unroll
        for (int i = 0; i < 2 * Decoder::kRegisters; ++i) {
          const int row = i % 2, at = 2 * Decoder::kRegisters * j + i;
          to[at / 4][at % 4] = decoder_.decode(words[word][row], row, k % kRecordK / kWordK, i / 2);
        }
      }
    }

    const Cta<C>& cta_;
    StageConsumer<C> stages_;
    StageScales<C, T> scales_;
    Decoder decoder_;
    Pair<T> of_sums_{};
    uint32_t tokens_, weights_;  // in stage 0
  };
};

}  // namespace qgemm
