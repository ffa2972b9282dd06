// Brings a tile's EpilogueParams to shared memory, and applies them to a thread's accumulators.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "epilogue/arithmetic.h"
#include "gemm/cta.cuh"
#include "gemm/gemm.h"

namespace qgemm {

template <int kCount, class T, class Index>
__device__ __forceinline__ void load_vector(T (&to)[kCount], Vector<T> from, int group, Index index,
                                            T absent, int lane) {
  const T* const first = from.data + group * from.group_stride;
#pragma unroll 1
  for (int i = lane; i < kCount; i += 32) {
    if (from.data) {
      copy_word(to + i, first + index(i) * from.stride);
    } else {
      to[i] = absent;
    }
  }
}

// Copies a tile's part of a vector in a few instructions, if it is one run below `limit`.
template <int kCount>
__device__ __forceinline__ bool try_run(float (&to)[kCount], Vector<float> from, int group,
                                        int first, int limit, int lane) {
  if (!from.data || from.stride != 1 || first > limit - kCount) return false;
  const float* const own = from.data + group * from.group_stride + first + lane;
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    if (i + 32 <= kCount || i + lane < kCount) copy_word(to + lane + i, own + i);
  }
  return true;
}

// All of a lane's loads are in flight before the first is widened.
template <int kCount, class Index>
__device__ __forceinline__ void load_floats(float (&to)[kCount], Vector<void> from, Float type,
                                            int group, Index index, float absent, int lane) {
  if (!from.data || type == Float::kFP32) {
    return load_vector(to, {static_cast<const float*>(from.data), from.stride, from.group_stride},
                       group, index, absent, lane);
  }
  uint16_t bits[divide_up(kCount, 32)];
  const auto* first = static_cast<const uint16_t*>(from.data) + group * from.group_stride;
#pragma unroll
  for (int i = 0; i < kCount; i += 32) bits[i / 32] = first[index(i + lane) * from.stride];
#pragma unroll
  for (int i = 0; i < kCount; i += 32) {
    if (i + lane >= kCount) break;
    to[i + lane] = type == Float::kBF16 ? float(__ushort_as_bfloat16(bits[i / 32]))
                                        : float(__ushort_as_half(bits[i / 32]));
  }
}

template <class C, bool = C::kExtended>
struct ExtraVectors {};

template <class C>
struct alignas(16) ExtraVectors<C, true> {
  float row_bias[C::kTokens], out_scale, padding[3];

  template <class Token>
  __device__ __forceinline__ void load_extras(const Cta<C>& cta, Token token) {
    const Extras& from = cta.params.gemm.extras;
    if (from.row_bias.data) {
      load_floats(row_bias, from.row_bias, from.row_bias_type, 0, token, kNoBias, cta.lane);
    }
    if (from.out_scale && cta.lane == 0) copy_word(&out_scale, from.out_scale);
  }

  __device__ __forceinline__ void add_row_bias(const Cta<C>& cta,
                                               float (&values)[C::kAccumulators]) const {
    if (!cta.params.gemm.extras.row_bias.data) return;
    const float* const own = row_bias + cta.first_accumulator().token;
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) values[i] += own[C::offset_of_accumulator(i).token];
  }
};

// The inputs for one tile. `vector_bytes` counts them.
template <class C>
struct alignas(16) Vectors : ExtraVectors<C> {
  using Accumulators = typename C::Accumulator[C::kAccumulators];

  float token_scale[C::kTokens], channel_scale[C::kChannels], bias[C::kChannels];
  int32_t zero_point[C::kZeroPoints ? C::kTokens : 1],
      column_sum[C::kZeroPoints ? C::kChannels : 1];
  typename C::Origin origin;

  // By one warp. Strides, absent inputs and types all end here, so the arithmetic has one form.
  // With an expert's short K this warp may set the pace, so what is absent is filled in only once:
  // while these vectors are `fresh`.
  __device__ __forceinline__ void load(const Cta<C>& cta, typename C::Origin at, bool fresh) {
    const Gemm& gemm = cta.params.gemm;
    const EpilogueParams& from = gemm.epilogue;
    const int lane = cta.lane, group = C::Scheduler::group(at), n = gemm.n;
    // Past the edge, the last one repeats.
    const auto token = [&](int i) { return min(at.token + i, gemm.m - 1); };
    const auto channel = [&](int i) {
      const int last = min(at.channel + i, n - 1);
      constexpr int kRun = C::kTile.zipped_rows();
      return cta.gated() ? last / (2 * kRun) * kRun + last % kRun + (last & kRun ? n / 2 : 0)
                         : last;
    };
    const auto wanted = [&](auto vector) { return !C::kGrouped || vector.data || fresh; };
    if (wanted(from.token_scale) &&
        !(C::kGrouped && try_run(token_scale, from.token_scale, 0, at.token, gemm.m, lane))) {
      load_vector(token_scale, from.token_scale, 0, token, kNoScale, lane);
    }
    if (wanted(from.channel_scale) &&
        !(C::kGrouped && !cta.gated() &&
          try_run(channel_scale, from.channel_scale, group, at.channel, n, lane))) {
      load_vector(channel_scale, from.channel_scale, group, channel, kNoScale, lane);
    }
    if (C::kInteger && C::kZeroPoints && from.column_sum.data) {
      load_vector(zero_point, from.zero_point, 0, token, kNoZeroPoint, lane);
      load_vector(column_sum, from.column_sum, group, channel, kNoColumnSum, lane);
    }
    if (wanted(from.bias))
      load_floats(bias, from.bias, from.bias_type, group, channel, kNoBias, lane);
    if constexpr (C::kExtended) this->load_extras(cta, token);
    if (lane == 0) origin = at;
  }

  __device__ __forceinline__ void remove_zero_points(const Cta<C>& cta, Accumulators& acc) const {
    if constexpr (C::kInteger && C::kZeroPoints) {
      if (!cta.params.gemm.epilogue.column_sum.data) return;
      const Position first = cta.first_accumulator();
#pragma unroll
      for (int i = 0; i < C::kAccumulators; ++i) {
        const Position at = C::offset_of_accumulator(i);
        acc[i] = remove_zero_point(acc[i], (zero_point + first.token)[at.token],
                                   (column_sum + first.channel)[at.channel]);
      }
    }
  }

  // Accumulator `i`'s value before the activation.
  __device__ __forceinline__ float apply(const Cta<C>& cta, const Accumulators& acc, int i) const {
    const Position first = cta.first_accumulator(), at = C::offset_of_accumulator(i);
    return dequantize(
        C::kInteger ? float(int32_t(acc[i])) : float(acc[i]), (token_scale + first.token)[at.token],
        (channel_scale + first.channel)[at.channel], (bias + first.channel)[at.channel]);
  }
};

// Activates every value, if `kind` is one of the formulas that are kUnrolled, or of the others.
template <bool kUnrolled, int kCount>
__device__ __forceinline__ bool try_activating(Activation kind, float (&values)[kCount]) {
  bool done = false;
  with_activation(kind, [&](auto formula) {
    using Formula = decltype(formula);
    if constexpr (Formula::kPointwise) {
      if constexpr (Formula::kUnrolled == kUnrolled) {
#pragma unroll
        for (float& value : values) value = Formula::apply(value);
        done = true;
      }
    }
  });
  return done;
}

// Registers cannot be indexed in a loop, and a copy of erf for each would triple the kernel. So
// the loop activates the first few values and rotates them to the back.
template <int kCount>
__device__ __forceinline__ void activate_values(Activation kind, float (&values)[kCount]) {
  if (kind == Activation::kNone || try_activating<true>(kind, values)) return;
  constexpr int kBatch = kCount % 8 == 0 ? 8 : 4;
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[i];
    try_activating<false>(kind, batch);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i + kBatch < kCount ? values[i + kBatch] : batch[i + kBatch - kCount];
    }
  }
}

}  // namespace qgemm
