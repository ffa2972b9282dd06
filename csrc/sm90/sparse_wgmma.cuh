// One step of K on the sparse tensor cores. An instruction multiplies 32 bytes of each row's kept
// weights by 64 bytes of each token, and takes the weights' positions from registers.
#pragma once

#include "formats/types.h"
#include "sm90/wgmma.cuh"

namespace qgemm {

// An MMA tile of 64 rows by Width columns, whose accumulators lie as `Wgmma`'s do. A stage has
// Depth tiles of tokens, one after the other, and one of weights.
template <Operands kOperands, int Width, int Depth>
struct SparseWgmma {
  static constexpr bool kInteger = kOperands == Operands::kInt8, kWide = bytes_of(kOperands) == 2;
  static constexpr int kInstructions = 2 * Depth, kSpans = kInstructions / bytes_of(kOperands);
  using Accumulator = std::conditional_t<kInteger, uint32_t, float>;

  // A register of each thread holds a strip's positions for one span, which is one instruction of
  // 8-bit codes or two of 16-bit ones. With lane = 4 * row + q, it has
  //
  //   8-bit    word q / 2 of row + 8 * (q % 2)
  //   16-bit   half-word q of the row, and above it the same of row + 8
  struct Positions {
    uint32_t spans[kSpans];
  };

  static __device__ __forceinline__ int offset_of_lane(int lane) {
    const int row = lane / 4, q = lane % 4;
    return kWide ? row * kSpanBytes + 2 * q : (row + q % 2 * 8) * kSpanBytes + q / 2 * 4;
  }

  // `address` is the strip's in shared memory, plus `offset_of_lane`.
  static __device__ __forceinline__ Positions read(uint32_t address) {
    Positions positions;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const void* const at = __cvta_shared_to_generic(address + span * kStripSpanBytes);
      if constexpr (kWide) {
        const auto* halves = static_cast<const uint16_t*>(at);
        positions.spans[span] = halves[0] | uint32_t(halves[8 * kSpanBytes / 2]) << 16;
      } else {
        positions.spans[span] = *static_cast<const uint32_t*>(at);
      }
      // Or the compiler may finish it between two wgmmas, which ptxas then serialises.
      cute::warpgroup_fence_operand(positions.spans[span]);
    }
    return positions;
  }

  // Starts acc = rows @ columns.T, or += if `add`.
  static __device__ __forceinline__ void start(Accumulator* acc, uint32_t rows, uint32_t columns,
                                               const Positions& positions, bool add) {
    cute::for_each(cute::make_int_sequence<kInstructions>{}, [&](auto each) {
      constexpr int i = decltype(each)::value;
      issue<kWide && i % 2>(acc, describe_tile<Depth * kStep / 2>(rows + i * 32 / 16),
                            describe_tile(columns + (i / 2 * Width * kStep + i % 2 * 64) / 16),
                            positions.spans[kWide ? i / 2 : i], add || i > 0,
                            std::make_index_sequence<Width / 2>{});
    });
  }

 private:
  // kSecond picks the pair of lanes, in each four, whose positions a 16-bit instruction reads.
  template <bool kSecond>
  static constexpr auto atom() {
    using namespace cute::SM90::GMMA;
    using Shape = cute::tuple<cute::Int<kMmaRows>, cute::Int<Width>, cute::Int<kStep>>;
    if constexpr (kWide) {
      using Code = std::conditional_t<kOperands == Operands::kFP16, cute::half_t, cute::bfloat16_t>;
      return ss_op_selector_sparse<Code, Code, float, Shape, Major::K, Major::K, ScaleIn::One,
                                   ScaleIn::One, SparseSel(kSecond)>();
    } else if constexpr (kInteger) {
      return ss_op_selector_sparse<int8_t, int8_t, int32_t, Shape>();
    } else {
      return ss_op_selector_sparse<cute::float_e4m3_t, cute::float_e4m3_t, float, Shape>();
    }
  }

  template <bool kSecond, size_t... kEach>
  static __device__ __forceinline__ void issue(Accumulator* acc, uint64_t rows, uint64_t columns,
                                               uint32_t positions, bool add,
                                               std::index_sequence<kEach...>) {
    using Atom = decltype(atom<kSecond>());
    Atom::fma(rows, columns, acc[kEach]..., positions, cute::SM90::GMMA::ScaleOut(add));
  }
};

}  // namespace qgemm
