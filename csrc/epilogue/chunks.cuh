// How a warp's part of a tile passes between its registers and runs of channels in global memory.
//
// A chunk is a strip's 16 rows by up to 64 columns of 16-bit values. It passes through a slot of
// shared memory, which holds a row for each token whichever way the tile lies.
#pragma once

#include "gemm/cta.cuh"
#include "gemm/gemm.h"

namespace qgemm {

template <class C>
struct Chunks {
  static constexpr int kChunks = C::kTile.chunks(), kMmaChunks = kChunks / C::kMmaTiles;
  // In a slot, a token's row is this many units of 16 bytes.
  static constexpr int kRowUnits = (C::kSwapped ? kStripRows : kChunkColumns) / 8;
  // A warp moves a chunk in turns, of one unit a lane.
  static constexpr int kTurnRows = 32 / kRowUnits;
  static constexpr int kUnitTurns =
      C::kSwapped && C::kWidth < kChunkColumns ? divide_up(C::kWidth, kTurnRows) : 4;

  // A chunk's part of the matrix: `span` channels of each of `rows` tokens. Past an edge, either
  // may be negative.
  template <class T>
  struct Extent {
    T* first;
    int rows, span;
  };

  // Spreads any 8 rows' units over all the banks, as TMA's swizzle of a row's width does.
  static __device__ __forceinline__ int swizzle(unsigned unit) {
    return unit ^ (unit / 8 % kRowUnits);
  }

  // The unit that a lane names to stmatrix or ldmatrix, for the chunk's 16 columns from `column`.
  // It is not yet swizzled.
  static __device__ __forceinline__ int matrix_unit(int lane, int column) {
    const int half = lane / 8 % 2, eight = column / 8 + lane / 16;
    return C::kSwapped ? (8 * eight + lane % 8) * kRowUnits + half
                       : (8 * half + lane % 8) * kRowUnits + eight;
  }

  static __device__ __forceinline__ Position position_of(const Cta<C>& cta, const Position& origin,
                                                         unsigned chunk) {
    const Position at =
        C::position_of(cta.strip_row(chunk / kMmaChunks), chunk % kMmaChunks * kChunkColumns);
    return {origin.token + at.token, origin.channel + at.channel};
  }

  template <class T, class Void>
  static __device__ __forceinline__ Extent<T> extent_of(const Cta<C>& cta, const Rows<Void>& matrix,
                                                        const typename C::Origin& origin,
                                                        unsigned chunk) {
    const int columns = min(kChunkColumns, C::kWidth - int(chunk % kMmaChunks * kChunkColumns));
    const auto [token, channel] = position_of(cta, origin, chunk);
    return {static_cast<T*>(matrix.data) + token * matrix.pitch + channel,
            min(C::kSwapped ? columns : kStripRows, cta.token_end(origin) - token),
            min(C::kSwapped ? kStripRows : columns, cta.params.gemm.n - channel)};
  }

  // Calls `move(value's index in the slot, row, column)` for each in `extent`, across the warp.
  template <class T, class Move>
  static __device__ __forceinline__ void for_each_value(Extent<T> extent, int lane, Move move) {
    constexpr int kRowValues = 8 * kRowUnits;
#pragma unroll 1
    for (int i = lane; i < extent.rows * kRowValues; i += 32) {
      const int row = unsigned(i) / kRowValues, column = unsigned(i) % kRowValues;
      if (column < extent.span) move(8 * swizzle(i >> 3) + (i & 7), row, column);
    }
  }
};

}  // namespace qgemm
