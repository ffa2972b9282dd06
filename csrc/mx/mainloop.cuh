// Decodes weights into registers, a panel at a time, while the panel before is multiplied.
#pragma once

#include "formats/mx.cuh"
#include "mx/scales.cuh"
#include "sm90/wgmma.cuh"

namespace qgemm::mx {

// A thread's part of one panel: for each of its two rows, 8 pairs of values.
struct Fragment {
  uint32_t pairs[2][2][4];

  // The operand of the panel's instruction `i`.
  __device__ __forceinline__ uint4 operator[](int i) const {
    const uint32_t *first = pairs[0][i / 2] + i % 2 * 2, *second = pairs[1][i / 2] + i % 2 * 2;
    return {first[0], second[0], first[1], second[1]};
  }
};

// With kFolded, scale bytes are below 128, and one multiply also makes up E2M1's deficit.
template <class C, bool kFolded>
__device__ __forceinline__ void decode_panel(Fragment& to, const uint4 (&chunks)[2],
                                             const uint32_t (&scales)[2], int panel) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint4& chunk = chunks[row];
    const uint32_t factors =
        kFolded ? (scales[row] + kE2M1Deficit) * kBothExponents : factors_of(scales[row]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t (&pairs)[4] = to.pairs[row][i];
      if constexpr (C::kElement == Element::kE2M1) {
        spread_e2m1(panel % 2 ? (i ? chunk.w : chunk.z) : (i ? chunk.y : chunk.x), pairs);
        if (!kFolded) scale_pairs(pairs, (127 + kE2M1Deficit) * kBothExponents);
      } else {
        spread_fp8<C::kElement>(i ? chunk.z : chunk.x, i ? chunk.w : chunk.y, pairs);
      }
      scale_pairs(pairs, factors);
    }
  }
}

template <int kTokens, size_t... kEach>
__device__ __forceinline__ void start_panel(float* sums, Fragment& weights, uint64_t tokens,
                                            std::index_sequence<kEach...>) {
  using Value = cutlass::bfloat16_t;
  using Shape = cute::tuple<cute::Int<kMmaRows>, cute::Int<kTokens>, cute::Int<kPanel>>;
  using Atom = decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape>());
#pragma unroll
  for (int i = 0; i < 4; ++i) pin_registers(weights.pairs[i / 2][i % 2]);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 a = weights[i];
    Atom::fma(a.x, a.y, a.z, a.w, tokens + 2 * i, sums[kEach]...);
  }
  cute::warpgroup_commit_batch();
}

// `offsets` are those of the thread's first chunk in each of its rows.
template <class C, bool kFolded>
__device__ __forceinline__ void multiply_step(const Memory<C>& memory, Cursor cursor,
                                              const Scales<C>& scales, int step, int2 offsets,
                                              float (&sums)[C::kTokens / 2]) {
  uint32_t bytes[2][2];
  uint4 chunks[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes[i / 2][i % 2] = scales.at(step, i / 2, i % 2);
  memory.header().full[cursor.stage].wait(cursor.parity);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = (i % 2 ? offsets.y : offsets.x) ^ i / 2 * 64;
    chunks[i / 2][i % 2] = *reinterpret_cast<const uint4*>(memory.weights(cursor.stage) + at);
  }
  const uint64_t tokens = describe_tile(tile_handle(memory.tokens(cursor.stage)));
  Fragment fragments[2];
#pragma unroll
  for (int panel = 0; panel < C::kPanels; ++panel) {
    const int half = 2 * panel / C::kPanels;
    if (panel >= 2) cute::warpgroup_wait<1>();
    decode_panel<C, kFolded>(fragments[panel % 2], chunks[half], bytes[half], panel);
    start_panel<C::kTokens>(sums, fragments[panel % 2], tokens + panel * C::kPanelBytes / 16,
                            std::make_index_sequence<C::kTokens / 2>{});
  }
  cute::warpgroup_wait<0>();
  pin_registers(sums);
  if (threadIdx.x % 32 == 0) memory.header().empty[cursor.stage].arrive();
}

// Whether it holds for any thread of the warpgroup, whose warps must all take one path to wgmma.
__device__ __forceinline__ bool any_in_warpgroup(bool holds) {
  int any;
  asm volatile(
      "{\n .reg .pred p;\n setp.ne.b32 p, %1, 0;\n barrier.red.or.pred p, %2, 128, p;\n selp.b32 "
      "%0, "
      "1, 0, p;\n}"
      : "=r"(any)
      : "r"(int(holds)), "r"(2 + threadIdx.x / 128));
  return __any_sync(~0u, any);  // which tells ptxas that the branch is uniform
}

template <class C>
__device__ __forceinline__ void multiply_steps(const Params& params, const Memory<C>& memory,
                                               const Work<C>& work, int2 rows,
                                               float (&sums)[C::kTokens / 2]) {
  Scales<C> scales(params, memory, work, rows);
  const auto chunk_of = [](int row) {
    int at = row * kStep + (threadIdx.x % 4 ^ row % 8) * 16;
    asm volatile("" : "+r"(at));  // or it would be worked out again in each step
    return at;
  };
  const int2 chunks{chunk_of(rows.x), chunk_of(rows.y)};
  Cursor cursor{0, 0};
  int step = 0;
  const auto run = [&](auto folded, int end) {
#pragma unroll 1
    do {
      multiply_step<C, decltype(folded)::value>(memory, cursor, scales, step, chunks, sums);
      cursor.advance(params.stages);
    } while (++step < end);
  };
#pragma unroll 1
  for (int batch = 0; step < work.steps; ++batch) {
    const int end = min(step + Scales<C>::kSteps, work.steps);
    const bool large = scales.open(batch, end < work.steps) & 0x80808080;
    if (C::kElement == Element::kE2M1 && !any_in_warpgroup(large)) {
      run(std::true_type{}, end);
    } else {
      run(std::false_type{}, end);
    }
  }
}

}  // namespace qgemm::mx
