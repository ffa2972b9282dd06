// The end of an MoE layer's first GEMM, with block scales. A tile of 128 gates and then their 128
// ups holds one whole block of each token's hidden units, in a quad of lanes. So they leave as the
// second GEMM's codes and scales, with the very bits that moe/passes.cu would give them.
#pragma once

#include <cuda_bf16.h>

#include <cfloat>
#include <cute/arch/copy_sm90.hpp>

#include "epilogue/chunks.cuh"
#include "quantize/scale.cuh"
#include "sm90/store.cuh"

namespace qgemm {

template <class C>
__device__ __forceinline__ void write_requantized(const Cta<C>& cta,
                                                  const float (&acc)[C::kAccumulators],
                                                  typename C::Origin origin) {
  using namespace quantize;
  using Layout = Chunks<C>;
  constexpr int kUps = C::kAccumulators / 2, kPackets = kUps / 2 / kPacket;
  constexpr ScaleRule kRule{0, 448, 0, FLT_MIN, false, false};
  const Gemm& gemm = cta.params.gemm;
  const int token = origin.token + cta.strip_row(0), rows = origin.token_end - token;
  if (rows <= 0 || origin.channel >= gemm.n) return;

  const auto rounded = [&](int i) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(acc[i], acc[i + 1]);
    const uint32_t bits = reinterpret_cast<const uint32_t&>(pair);
    return float2{__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
  };
  uint2 codes[2][kPackets];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Packet<float> units[kPackets];
    Range<false> range;
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
#pragma unroll
      for (int at = 0; at < kPacket; at += 2) {
        const int i = 2 * (packet * kPacket + at + half);
        const float2 gates = rounded(i), ups = rounded(kUps + i);
        units[packet].at[at] = Silu::gate(gates.x, ups.x);
        units[packet].at[at + 1] = Silu::gate(gates.y, ups.y);
      }
      range.include(units[packet]);
    }
    range.join_lanes(4);
    const float scale = symmetric_scale(kRule, range.high, INFINITY);
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      codes[half][packet] = encode_by_reciprocal(units[packet], scale, /*integer=*/false);
    }
    const int row = 8 * half + cta.lane / 4;
    const Rows<float>& scales = cta.params.gemm.out_scales;
    store_if(row < rows && cta.lane % 4 == 0,
             scales.data + (token + row) * scales.pitch + origin.channel / C::kChannels, scale);
  }

  uint4* const slot = reinterpret_cast<uint4*>(cta.scratch(cta.warp));
  __syncwarp();
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
    const uint2 upper = codes[0][packet], lower = codes[1][packet];
    uint4& to = slot[Layout::swizzle(Layout::matrix_unit(cta.lane, 16 * packet))];
    cute::SM90_U32x4_STSM_N::copy(upper.x, lower.x, upper.y, lower.y,
                                  reinterpret_cast<cute::uint128_t&>(to));
  }
  __syncwarp();
  const int row = cta.lane / Layout::kRowUnits;
  uint8_t* out = static_cast<uint8_t*>(gemm.out.data) + (token + row) * gemm.out.pitch +
                 origin.channel / 2 + cta.lane % Layout::kRowUnits * 16;
#pragma unroll
  for (int i = 0; i < Layout::kUnitTurns; ++i, out += Layout::kTurnRows * gemm.out.pitch) {
    // Each word has two codes of the unit's first eight, and two of its second.
    const auto [x, y, z, w] = slot[Layout::swizzle(32 * i + cta.lane)];
    store_if(row + i * Layout::kTurnRows < rows, out,
             uint4{__byte_perm(x, y, 0x5410), __byte_perm(z, w, 0x5410), __byte_perm(x, y, 0x7632),
                   __byte_perm(z, w, 0x7632)});
  }
}

}  // namespace qgemm
