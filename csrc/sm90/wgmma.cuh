// One step of K on the tensor cores, through CuTe's wgmma atoms.
#pragma once

#include <cutlass/numeric_types.h>

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "plan/tile.h"
#include "sm90/pipeline.cuh"

namespace qgemm {

// The low word of wgmma's descriptor: a tile's address, in units of 16 bytes.
__device__ __forceinline__ uint32_t tile_handle(const void* tile) {
  return (shared_address(tile) & 0x3FFFF) / 16;
}

// For rows of 128 or 64 bytes, as TMA's swizzle of that width leaves them.
template <int kRowBytes = kStep>
__device__ __forceinline__ uint64_t describe_tile(uint32_t handle) {
  using Swizzle = cute::SM90::GMMA::LayoutType;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = uint8_t(kRowBytes == 128 ? Swizzle::B128 : Swizzle::B64);
  descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
  return descriptor.desc_ | handle;
}

// An MMA tile of 64 rows by Width columns. Thread t of warp w holds, in acc[4 * j + 2 * h + i],
// row 16 * w + 8 * h + t / 4 and column 8 * j + 2 * (t % 4) + i.
template <class RowCode, class ColumnCode, int Width>
struct Wgmma {
  static constexpr bool kInteger = std::is_same_v<RowCode, int8_t>;
  using Accumulator = std::conditional_t<kInteger, uint32_t, float>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<
                        RowCode, ColumnCode, std::conditional_t<kInteger, int32_t, float>,
                        cute::tuple<cute::Int<kMmaRows>, cute::Int<Width>, cute::Int<kStep>>>());
  static constexpr int kAtomK = 32;
  static_assert(sizeof(typename Atom::CRegisters) == Width / 2 * sizeof(Accumulator),
                "wgmma has no atom of this width");

  // Starts acc = rows @ columns.T, or += if `add`.
  static __device__ __forceinline__ void start(Accumulator* acc, uint32_t rows, uint32_t columns,
                                               bool add) {
#pragma unroll
    for (int k = 0; k < kStep; k += kAtomK) {
      issue(acc, describe_tile(rows + k / 16), describe_tile(columns + k / 16), add || k > 0,
            std::make_index_sequence<Width / 2>{});
    }
  }

 private:
  template <size_t... kEach>
  static __device__ __forceinline__ void issue(Accumulator* acc, uint64_t rows, uint64_t columns,
                                               bool add, std::index_sequence<kEach...>) {
    Atom::fma(rows, columns, acc[kEach]..., cute::SM90::GMMA::ScaleOut(add));
  }
};

// Keeps the compiler from moving a use of `acc` across the start or the end of a wgmma.
template <class Accumulator, int kCount>
__device__ __forceinline__ void pin_registers(Accumulator (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(acc[i]);
}

// The same MMA tile, with its rows in registers: four for each instruction.
template <class Value, int Width>
struct RegisterWgmma {
  using Shape =
      cute::tuple<cute::Int<kMmaRows>, cute::Int<Width>, cute::Int<kStep / sizeof(Value)>>;
  using Atom = decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape>());
  static_assert(sizeof(typename Atom::CRegisters) == Width / 2 * sizeof(float),
                "wgmma has no atom of this width");

  // Starts and commits acc += rows @ columns.T.
  template <int kCount>
  static __device__ __forceinline__ void start(float* acc, uint32_t (&rows)[kCount][4],
                                               uint32_t columns) {
#pragma unroll
    for (auto& registers : rows) pin_registers(registers);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      issue(acc, rows[i], describe_tile(columns + 2 * i), std::make_index_sequence<Width / 2>{});
    }
    cute::warpgroup_commit_batch();
  }

 private:
  template <size_t... kEach>
  static __device__ __forceinline__ void issue(float* acc, uint32_t (&rows)[4], uint64_t columns,
                                               std::index_sequence<kEach...>) {
    Atom::fma(rows[0], rows[1], rows[2], rows[3], columns, acc[kEach]...);
  }
};

}  // namespace qgemm
