// Adds a tile's residual to a thread's values.
//
// A 16-bit one comes in as results go out: in whole runs of channels, and through a slot. L2 has
// fetched it during the mainloop, and as many chunks are in flight as there are registers for.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "epilogue/chunks.cuh"
#include "formats/floats.cuh"
#include "sm90/store.cuh"

namespace qgemm {

// By the vectors' warp.
template <class C>
__device__ __forceinline__ void prefetch_residual(const Cta<C>& cta, typename C::Origin origin) {
  const Gemm& gemm = cta.params.gemm;
  const Extras& extras = gemm.extras;
  const int size = bytes_of(extras.residual_type);
  const int bytes = min(gemm.n - origin.channel, C::kChannels) * size;
  if (!extras.residual.data || !gemm.aligned_residual() || bytes <= 0 || cta.place.z) return;
  const int end = min(cta.token_end(origin), origin.token + C::kTokens);
#pragma unroll 1
  for (int token = origin.token + cta.lane; token < end; token += 32) {
    const int64_t first = token * extras.residual.pitch + origin.channel;
    prefetch_to_l2(static_cast<const char*>(extras.residual.data) + first * size, bytes);
  }
  __syncwarp();
}

template <class C>
class Residual {
  using Layout = Chunks<C>;
  using Values = float[C::kAccumulators];
  static constexpr int kChunks = Layout::kChunks, kTurns = Layout::kUnitTurns;
  static constexpr int kSpare = C::kRegisters - C::kAccumulators - 56;
  static constexpr int kAhead = std::clamp(kSpare / (4 * kTurns), 1, kChunks);

 public:
  __device__ explicit Residual(const Cta<C>& cta) : cta_(cta), from_(cta.params.gemm.extras) {}

  // Starts the loads of the first chunks.
  __device__ __forceinline__ void start(typename C::Origin origin) {
    if (in_units_) {
#pragma unroll
      for (int chunk = 0; chunk < kAhead; ++chunk) fetch(origin, chunk);
    } else {
      skip();
    }
  }

  // In place of `start`. Or ptxas would keep the units of the tile before.
  __device__ __forceinline__ void skip() {
#pragma unroll
    for (int i = 0; i < kAhead * kTurns; ++i) units_[i / kTurns][i % kTurns] = {};
  }

  __device__ __forceinline__ bool in_units() const { return in_units_; }

  // `slot` is the warp's own, and free.
  __device__ __forceinline__ void add_to(Values& values, typename C::Origin origin, uint4* slot) {
    if (!from_.residual.data) return;
    if (from_.residual_type == Float::kFP32) return add_float32(values, origin);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      __syncwarp();
      if (in_units_) {
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          slot[Layout::swizzle(32 * i + cta_.lane)] = units_[chunk % kAhead][i];
        }
        if (chunk + kAhead < kChunks) fetch(origin, chunk + kAhead);
      } else {
        copy_values(origin, chunk, reinterpret_cast<uint16_t*>(slot));
      }
      __syncwarp();
      from_.residual_type == Float::kBF16 ? add_slot<Float::kBF16>(values, chunk, slot)
                                          : add_slot<Float::kFP16>(values, chunk, slot);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ auto extent_of(typename C::Origin origin, int chunk) const {
    return Layout::template extent_of<const uint16_t>(cta_, from_.residual, origin, chunk);
  }

  __device__ __forceinline__ void fetch(typename C::Origin origin, int chunk) {
    const auto extent = extent_of(origin, chunk);
    const int64_t pitch = from_.residual.pitch;
    const int row = cta_.lane / Layout::kRowUnits, offset = cta_.lane % Layout::kRowUnits * 8;
    const uint16_t* from = extent.first + row * pitch + offset;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, from += Layout::kTurnRows * pitch) {
      units_[chunk % kAhead][i] =
          load_unit_if(offset < extent.span && i * Layout::kTurnRows < extent.rows - row, from);
    }
  }

  // For rows that start anywhere.
  __device__ __forceinline__ void copy_values(typename C::Origin origin, int chunk,
                                              uint16_t* slot) const {
    const auto extent = extent_of(origin, chunk);
    Layout::for_each_value(extent, cta_.lane, [&](int index, int row, int column) {
      slot[index] = extent.first[row * from_.residual.pitch + column];
    });
  }

  template <Float kType>
  __device__ __forceinline__ void add_slot(Values& values, int chunk, const uint4* slot) const {
    const int first = chunk % Layout::kMmaChunks * kChunkColumns;
#pragma unroll
    for (int column = 0; column < kChunkColumns; column += 16) {
      if (first + column >= C::kWidth) break;
      const auto& unit = reinterpret_cast<const cute::uint128_t&>(
          slot[Layout::swizzle(Layout::matrix_unit(cta_.lane, column))]);
      const bool half = first + column + 8 == C::kWidth;
      uint32_t pairs[4];
      if constexpr (!C::kSwapped) {
        cute::SM75_U32x4_LDSM_N::copy(unit, pairs[0], pairs[1], pairs[2], pairs[3]);
      } else if (half) {
        cute::SM75_U16x4_LDSM_T::copy(unit, pairs[0], pairs[1]);
      } else {
        cute::SM75_U16x8_LDSM_T::copy(unit, pairs[0], pairs[1], pairs[2], pairs[3]);
      }
      float* const to = values + (chunk / Layout::kMmaChunks * C::kWidth + first + column) / 2;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!half || i < 4) to[i] += widen(pairs[i / 2] >> i % 2 * 16, kType);
      }
    }
  }

  // A warp's float32 loads take whole sectors as they are.
  __device__ __forceinline__ void add_float32(Values& values, typename C::Origin origin) const {
    const Position first = cta_.first_accumulator();
    const int token = origin.token + first.token, channel = origin.channel + first.channel;
    const int rows = cta_.token_end(origin) - token, span = cta_.params.gemm.n - channel;
    const int64_t pitch = from_.residual.pitch;
    const float* const from =
        static_cast<const float*>(from_.residual.data) + token * pitch + channel;
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) {
      const Position at = C::offset_of_accumulator(i);
      values[i] +=
          load_if(at.token < rows && at.channel < span, from + at.token * pitch + at.channel);
    }
  }

  const Cta<C>& cta_;
  const Extras& from_;
  const bool in_units_ = warp_uniform(from_.residual.data && from_.residual_type != Float::kFP32 &&
                                      cta_.params.gemm.aligned_residual());
  uint4 units_[kAhead][kTurns];
};

}  // namespace qgemm
