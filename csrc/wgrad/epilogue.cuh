// Writes a weight gradient's tile, or adds it to what is there.
//
// 16-bit results leave by TMA, from a warp's slots of shared memory. Float32 ones go straight from
// the accumulators, of which four lanes fill a sector.
#pragma once

#include <cuda_bf16.h>

#include <cute/arch/copy_sm90.hpp>

#include "formats/floats.cuh"
#include "gemm/cta.cuh"
#include "sm90/store.cuh"

namespace qgemm {

struct WgradEpilogue {
  template <class C>
  struct Storage {
    __device__ void init() {}
  };

  template <class C>
  static __device__ void load(const Cta<C>&) {}

  template <class C>
  class Consumer {
    // A chunk is a strip's 16 rows by kChunkColumns, and has a slot. Its rows are kUnits of 16
    // bytes.
    static constexpr int kChunks = C::kWidth / kChunkColumns, kUnits = kChunkColumns / 8;

   public:
    __device__ Consumer(const Cta<C>& cta, uint8_t* scratch) : cta_(cta), slots_(scratch) {}

    __device__ __forceinline__ void begin(int cluster_tile) { cluster_tile_ = cluster_tile; }
    __device__ void keep_pace(int, int) {}

    __device__ __forceinline__ bool run(float (&acc)[C::kAccumulators], bool) {
      const typename C::Origin origin = cta_.scheduler.origin_of(cta_, cluster_tile_);
      // Adding an empty group's zeros would turn -0 into +0.
      if (cta_.params.schedule.accumulates && origin.steps == 0) return true;
      const Float type = cta_.params.gemm.output;
      if (type == Float::kFP32) {
        if (cta_.params.schedule.accumulates) add_output<float2>(acc, origin);
        for_each_pair<float2>(origin, [&](int i, bool inside, float2* to) {
          store_if(inside, to, uint2{__float_as_uint(acc[i]), __float_as_uint(acc[i + 1])});
        });
        return true;
      }
      if (cta_.params.schedule.accumulates) add_output<float>(acc, origin);
      type == Float::kBF16 ? write_chunks<true>(acc, origin) : write_chunks<false>(acc, origin);
      return true;
    }

    __device__ __forceinline__ void finish() { cute::tma_store_wait<0>(); }

   private:
    // Calls `visit(first accumulator, whether it is inside, its place)` for each neighbouring two.
    template <class Pair, class Visit>
    __device__ __forceinline__ void for_each_pair(typename C::Origin origin, Visit visit) const {
      const Gemm& gemm = cta_.params.gemm;
      const Position first = cta_.first_accumulator();
      const int top = origin.token + first.token, left = origin.channel + first.channel;
      const int64_t at =
          origin.group * cta_.params.schedule.out_stride + top * gemm.out.pitch + left;
      Pair* const pairs = static_cast<Pair*>(gemm.out.data) + at / 2;
#pragma unroll
      for (int i = 0; i < C::kAccumulators; i += 2) {
        const auto [row, column] = C::offset_of_accumulator(i);
        visit(i, row < gemm.m - top && column < gemm.n - left,
              pairs + row / 2 * gemm.out.pitch + column / 2);
      }
    }

    // A Pair has the size of two results.
    template <class Pair>
    __device__ __forceinline__ void add_output(float (&acc)[C::kAccumulators],
                                               typename C::Origin origin) const {
      const Float type = cta_.params.gemm.output;
      for_each_pair<Pair>(origin, [&](int i, bool inside, const Pair* from) {
        const Pair pair = inside ? __ldcg(from) : Pair{};
        if constexpr (sizeof(Pair) == 8) {
          acc[i] += pair.x, acc[i + 1] += pair.y;
        } else {
          acc[i] += widen(__float_as_uint(pair), type);
          acc[i + 1] += widen(__float_as_uint(pair) >> 16, type);
        }
      });
    }

    template <bool kBF16>
    static __device__ __forceinline__ uint32_t rounded(const float* pair) {
      if constexpr (kBF16) {
        const __nv_bfloat162 both = __floats2bfloat162_rn(pair[0], pair[1]);
        return reinterpret_cast<const uint32_t&>(both);
      } else {
        const __half2 both = __floats2half2_rn(pair[0], pair[1]);
        return reinterpret_cast<const uint32_t&>(both);
      }
    }

    template <bool kBF16>
    __device__ __forceinline__ void write_chunks(const float (&acc)[C::kAccumulators],
                                                 typename C::Origin origin) const {
      unsigned lane = cta_.lane;
      asm volatile("" : "+r"(lane));  // or every address would stay in a register from tile to tile
      cute::tma_store_wait<0>();
      __syncwarp();
#pragma unroll
      for (int square = 0; square < C::kWidth / 16; ++square) {
        const float* const from = acc + 8 * square;
        const unsigned unit = lane % 16 * kUnits + 2 * square % kUnits + lane / 16;
        auto* const slot =
            reinterpret_cast<cute::uint128_t*>(slots_ + 2 * square / kUnits * kChunkBytes);
        cute::SM90_U32x4_STSM_N::copy(rounded<kBF16>(from), rounded<kBF16>(from + 2),
                                      rounded<kBF16>(from + 4), rounded<kBF16>(from + 6),
                                      slot[unit ^ lane % kUnits]);
      }
      fence_async_proxy();
      __syncwarp();
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          cute::SM90_TMA_STORE_3D::copy(&cta_.params.chunks, slots_ + chunk * kChunkBytes,
                                        2 * (origin.channel + chunk * kChunkColumns),
                                        origin.token + cta_.strip_row(0), origin.group);
        }
        cute::tma_store_arrive();
      }
    }

    const Cta<C>& cta_;
    uint8_t* const slots_;
    int cluster_tile_;
  };
};

}  // namespace qgemm
