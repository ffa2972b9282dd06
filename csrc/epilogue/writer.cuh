// Takes a warp's finished values to global memory, a chunk at a time. An FP8 code has 16 bits of
// its own until it leaves its slot.
//
// All SMs end a tile at about the same time, and L2 takes microseconds to absorb what they write.
// So where nothing else hides that, a tile is parked in spare registers and slots, and leaves a
// chunk at a time during the next tile's mainloop.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm90.hpp>

#include "epilogue/activations.h"
#include "epilogue/chunks.cuh"
#include "formats/floats.cuh"
#include "gemm/gemm.h"
#include "sm90/store.cuh"

namespace qgemm {

// silu(gate) * up, for eight 16-bit values of each.
template <class Pair>
__device__ __forceinline__ uint4 gate_unit(uint4 gates, uint4 ups) {
  const auto two = [](uint32_t gate_bits, uint32_t up_bits) {
    const Pair gate = reinterpret_cast<Pair&>(gate_bits), up = reinterpret_cast<Pair&>(up_bits);
    const Pair result(Silu::gate(gate.x, up.x), Silu::gate(gate.y, up.y));
    return reinterpret_cast<const uint32_t&>(result);
  };
  return {two(gates.x, ups.x), two(gates.y, ups.y), two(gates.z, ups.z), two(gates.w, ups.w)};
}

template <class C>
class Writer {
  using Layout = Chunks<C>;
  static constexpr int kChunks = Layout::kChunks, kMmaChunks = Layout::kMmaChunks;
  static constexpr int kRowUnits = Layout::kRowUnits, kSlots = C::kTile.slots();
  // A promoted mainloop has no cycle to spare, so it keeps a slot for each chunk, and TMA takes the
  // whole ones.
  static constexpr bool kHasTmaChunks = C::kPromoted && C::kWidth >= kChunkColumns;
  static constexpr int kNoTurn = -1;

 public:
  __device__ Writer(const Cta<C>& cta, uint8_t* scratch)
      : cta_(cta), slots_(reinterpret_cast<uint4*>(scratch)) {}

  // The tile before must have left.
  __device__ __forceinline__ void park(const float (&values)[C::kAccumulators],
                                       typename C::Origin origin) {
    origin_ = origin;
    if (output() == Float::kFP32 || (C::kExtended && output() == Float::kInt32)) {
      write_float32(values);
      // Or ptxas would keep the tile before in its registers, all through this one's epilogue.
#pragma unroll
      for (uint32_t& pair : pairs_) pair = 0;
      return;
    }
    round_to_pairs<C::kAccumulators>(values, pairs_);
#pragma unroll
    for (int chunk = 0; chunk < kSlots; ++chunk) fill_slot(chunk, chunk);
    waiting_ = kChunks;
  }

  // A chunk every other step, or more where the mainloop is too short for that.
  __device__ __forceinline__ void keep_pace(int step, int left) {
    if (__builtin_expect(waiting_ > 0, 0)) {
      write_until(min(left, kChunks - (step + 1) / 2));
    }
  }

  // Each warp's slots go to TMA in a step of their own, so that the loads of the next tile do not
  // queue behind a whole tile's stores.
  __device__ __forceinline__ void give_in_turn(int step) {
    if (step != turn_) return;
    turn_ = kNoTurn;
    start_stores();
    __syncwarp();
  }

  __device__ __forceinline__ void write_parked() { write_until(0); }

  // Returns once TMA has read all that this warp gave it.
  __device__ __forceinline__ void wait_for_slots() const {
    if constexpr (kHasTmaChunks) cute::tma_store_wait<0>();
    __syncwarp();
  }

  // Each chunk leaves as soon as `value(i)` has given its values, which take at most 16 bits.
  // With `more_tiles`, a tile that `takes_turns` leaves during the next one.
  template <class Value>
  __device__ __forceinline__ void write_now(Value value, typename C::Origin origin,
                                            bool more_tiles = false) {
    origin_ = origin;
    wait_for_slots();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      constexpr int kMost = (C::kWidth < kChunkColumns ? C::kWidth : kChunkColumns) / 2;
      constexpr int kLast = C::kWidth / 2 - (kMmaChunks - 1) * kMost;
      const int first = chunk / kMmaChunks * (C::kWidth / 2) + chunk % kMmaChunks * kMost;
      const bool last = chunk % kMmaChunks == kMmaChunks - 1;
      float values[kMost];
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (!last || i < kLast) values[i] = value(first + i);
      }
      last ? round_to_pairs<kLast>(values, pairs_ + first / 2)
           : round_to_pairs<kMost>(values, pairs_ + first / 2);
      if (chunk >= kSlots) __syncwarp();
      fill_slot(chunk % kSlots, chunk);
      if (!kHasTmaChunks) write_slot(chunk % kSlots, chunk);
    }
    if constexpr (kHasTmaChunks) {
      if (cta_.params.aligned_output) return give_to_tma(more_tiles);
      waiting_ = kChunks;
      write_parked();
    }
  }

 private:
  using Extent = typename Layout::template Extent<uint16_t>;

  __device__ __forceinline__ Float output() const { return cta_.params.gemm.output; }

  template <int kCount>
  __device__ __forceinline__ void round_to_pairs(const float* values, uint32_t* pairs) const {
    const auto each = [&](auto round) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const auto pair = round(values[i], values[i + 1]);
        pairs[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      }
    };
    const auto each_code = [&](Float type) {
      each([=](float low, float high) {
        return __byte_perm(round_to_codes(low, high, type), 0, 0x4140);
      });
    };
    if (output() == Float::kBF16) {
      each([](float low, float high) { return __floats2bfloat162_rn(low, high); });
    } else if (C::kExtended && output() == Float::kE4M3) {
      each_code(Float::kE4M3);
    } else if (C::kExtended && output() == Float::kE5M2) {
      each_code(Float::kE5M2);
    } else {
      each([](float low, float high) { return __floats2half2_rn(low, high); });
    }
  }

  // A warp's float32 stores fill whole sectors as they are. An int32 passes as a float's bits.
  __device__ __forceinline__ void write_float32(const float (&values)[C::kAccumulators]) const {
    const Gemm& gemm = cta_.params.gemm;
    const Position first = cta_.first_accumulator();
    const int token = origin_.token + first.token, channel = origin_.channel + first.channel;
    float* const out = static_cast<float*>(gemm.out.data) + token * gemm.out.pitch + channel;
#pragma unroll
    for (int i = 0; i < C::kAccumulators; ++i) {
      const Position at = C::offset_of_accumulator(i);
      store_if(at.token < cta_.token_end(origin_) - token && at.channel < gemm.n - channel,
               out + at.token * gemm.out.pitch + at.channel, values[i]);
    }
  }

  // `chunk` must be known at compile time, since it picks registers.
  __device__ __forceinline__ void fill_slot(int slot, int chunk) {
    const int first = chunk % kMmaChunks * kChunkColumns;
    const uint32_t* const mma_tile = pairs_ + chunk / kMmaChunks * (C::kWidth / 4);
#pragma unroll
    for (int column = 0; column < kChunkColumns; column += 16) {
      if (first + column >= C::kWidth) break;
      const uint32_t* from = mma_tile + (first + column) / 4;
      const int unit = Layout::matrix_unit(cta_.lane, column);
      auto& to = reinterpret_cast<cute::uint128_t&>(
          slots_[slot * kChunkBytes / 16 + Layout::swizzle(unit)]);
      if constexpr (!C::kSwapped) {
        static_assert(C::kWidth % 16 == 0);
        cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3], to);
      } else if (first + column + 8 == C::kWidth) {
        cute::SM90_U16x4_STSM_T::copy(from[0], from[1], to);
      } else {
        cute::SM90_U16x8_STSM_T::copy(from[0], from[1], from[2], from[3], to);
      }
    }
  }

  __device__ __forceinline__ void write_until(int left) {
#pragma unroll 1
    for (; waiting_ > max(left, 0); --waiting_) {
      const int chunk = kChunks - waiting_;
#pragma unroll
      for (int held = kSlots; held < kChunks; ++held) {
        if (chunk == held) fill_slot(0, held);
      }
      const int slot = chunk < kSlots ? chunk : 0;
      C::kSwapped&& cta_.gated() ? write_gated(slot, chunk) : write_slot(slot, chunk);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void write_slot(int slot, int chunk) const {
    const uint4* units = slots_ + slot * kChunkBytes / 16;
    if constexpr (C::kExtended) {
      if (is_fp8(output())) return write_codes(units, chunk);
    }
    const Extent extent = extent_of(chunk);
    __syncwarp();
    cta_.params.aligned_output ? write_units(units, extent) : write_values(units, extent);
  }

  __device__ __forceinline__ void write_codes(const uint4* slot, int chunk) const {
    const Gemm& gemm = cta_.params.gemm;
    const auto extent = Layout::template extent_of<uint8_t>(cta_, gemm.out, origin_, chunk);
    const int64_t pitch = gemm.out.pitch;
    uint8_t* out = extent.first;
    __syncwarp();
    if (!gemm.aligned(gemm.out, Float::kE4M3, sizeof(uint2))) {
      return Layout::for_each_value(extent, cta_.lane, [&](int index, int row, int column) {
        out[row * pitch + column] = reinterpret_cast<const uint16_t*>(slot)[index];
      });
    }
    const int row = cta_.lane / kRowUnits, offset = cta_.lane % kRowUnits * 8;
    out += row * pitch + offset;
#pragma unroll
    for (int i = 0; i < Layout::kUnitTurns; ++i, out += Layout::kTurnRows * pitch) {
      const uint4 unit = slot[Layout::swizzle(32 * i + cta_.lane)];
      store_if(offset < extent.span && i * Layout::kTurnRows < extent.rows - row, out,
               uint2{__byte_perm(unit.x, unit.y, 0x6420), __byte_perm(unit.z, unit.w, 0x6420)});
    }
  }

  // A token's row is a unit of gates and a unit of ups. In the epilogue their arithmetic would
  // leave the tensor cores idle for longer than a pass of its own takes; here it is hidden.
  __device__ __forceinline__ void write_gated(int slot, int chunk) const {
    const Gemm& gemm = cta_.params.gemm;
    const uint4* units = slots_ + slot * kChunkBytes / 16;
    const Extent extent = extent_of(chunk);
    uint16_t* const out = extent.first - position_of_chunk(chunk).channel / 2;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < extent.rows && extent.span > 0; first += 32) {
      const int row = first + cta_.lane;
      const uint4 gates = units[Layout::swizzle(2 * row)],
                  ups = units[Layout::swizzle(2 * row + 1)];
      store_if(row < extent.rows, out + row * gemm.out.pitch,
               gemm.output == Float::kBF16 ? gate_unit<__nv_bfloat162>(gates, ups)
                                           : gate_unit<__half2>(gates, ups));
    }
  }

  __device__ __forceinline__ Position position_of_chunk(unsigned chunk) const {
    return Layout::position_of(cta_, origin_, chunk);
  }

  // TMA stops at the matrix's edge, but not at a group's.
  __device__ __forceinline__ bool is_whole(int chunk) const {
    constexpr int kRows = C::kSwapped ? kChunkColumns : kStripRows;
    return (chunk % kMmaChunks + 1) * kChunkColumns <= C::kWidth &&
           (!C::kGrouped || position_of_chunk(chunk).token + kRows <= cta_.token_end(origin_));
  }

  __device__ __forceinline__ void start_stores() const {
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!is_whole(chunk)) continue;
      const Position at = position_of_chunk(chunk);
      cute::SM90_TMA_STORE_2D::copy(&cta_.params.chunks, slots_ + chunk * kChunkBytes / 16,
                                    at.channel, at.token);
    }
    cute::tma_store_arrive();
  }

  // One fence serves all the slots, since it takes longer than filling one.
  __device__ __forceinline__ void give_to_tma(bool more_tiles) {
    cute::tma_store_fence();
    __syncwarp();
    if (C::kTile.takes_turns() && more_tiles && cta_.steps >= C::kWarps) {
      turn_ = cta_.warp;
      return;
    }
    start_stores();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!is_whole(chunk)) write_units(slots_ + chunk * kChunkBytes / 16, extent_of(chunk));
    }
  }

  __device__ __forceinline__ Extent extent_of(unsigned chunk) const {
    return Layout::template extent_of<uint16_t>(cta_, cta_.params.gemm.out, origin_, chunk);
  }

  __device__ __forceinline__ void write_units(const uint4* slot, Extent extent) const {
    auto [out, rows, span] = extent;
    constexpr int kRowsAtOnce = Layout::kTurnRows, kTurns = Layout::kUnitTurns;
    const int64_t pitch = cta_.params.gemm.out.pitch;
    const int row = cta_.lane / kRowUnits, offset = cta_.lane % kRowUnits * 8;
    uint4 units[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) units[i] = slot[Layout::swizzle(32 * i + cta_.lane)];
    out += row * pitch + offset;
#pragma unroll
    for (int i = 0; i < kTurns; ++i, out += kRowsAtOnce * pitch) {
      store_if(offset < span && i * kRowsAtOnce < rows - row, out, units[i]);
    }
  }

  // Rows that start anywhere go a value at a time, still side by side across the warp.
  __device__ __forceinline__ void write_values(const uint4* slot, Extent extent) const {
    auto [out, rows, span] = extent;
    // The swizzle repeats after kTurns, so a lane's addresses are constants from a few bases.
    constexpr int kRowValues = 8 * kRowUnits, kTurns = C::kSwapped ? 8 : 16;
    constexpr int kRowsAtOnce = 32 * kTurns / kRowValues, kRowsATurn = divide_up(32, kRowValues);
    const int64_t pitch = cta_.params.gemm.out.pitch;
    const int row = cta_.lane / kRowValues, offset = cta_.lane % kRowValues;
    const auto* from = reinterpret_cast<const uint16_t*>(slot) + cta_.lane % 8;
    out += row * pitch + offset;
#pragma unroll 1
    for (int left = rows; left > 0; left -= kRowsAtOnce, from += 32 * kTurns) {
      uint16_t values[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int unit = Layout::swizzle(4 * i);
        values[i] = (from + 8 * (unit % 4 ^ cta_.lane / 8))[8 * (unit - unit % 4)];
      }
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int down = 32 * i / kRowValues, across = 32 * i % kRowValues;
        store_if(down < left - row && across < span - offset, out + across, values[i]);
        if (across + 32 >= kRowValues) out += kRowsATurn * pitch;
      }
    }
  }

  const Cta<C>& cta_;
  uint4* const slots_;
  uint32_t pairs_[C::kAccumulators / 2];
  typename C::Origin origin_{};
  int waiting_ = 0;     // chunks
  int turn_ = kNoTurn;  // the step in which the slots leave
};

}  // namespace qgemm
