// Brings an expert's tokens to the stages from wherever they lie, which TMA cannot. Eight lanes
// copy a row, to where TMA's swizzle would put it, so a warp copies four rows a turn.
//
// A full tile leaves a warp about 30 cycles a turn, but a copy holds its address's registers for
// longer. So a batch of turns finds all its addresses first, and then starts its copies.
#pragma once

#include <numeric>

#include "gemm/mainloop/tiles.cuh"
#include "gemm/params.h"

namespace qgemm {

template <class C>
class Gather {
  static constexpr int kUnit = 16, kLanes = kStep / kUnit;
  static constexpr int kTurnRows = 32 * gathering_warps(C::kPromoted) / kLanes;
  // A tile's last batch repeats its last row, so narrow and deep tiles take short batches.
  static constexpr int kTurns =
      std::gcd(C::kTokens / kTurnRows, (C::kTokens < 96 ? 4 : 8) / std::min(C::kDepth, 2));
  static constexpr int kBatchRows = kTurns * kTurnRows;

  // Those of one thread's rows in a batch. The header ends with them, by batch, and then by first
  // row.
  struct alignas(std::min(4 * kTurns, 16)) Sources {
    uint32_t at[kTurns];
  };

 public:
  __device__ explicit Gather(const Cta<C>& cta) : cta_(cta) {}

  __device__ __forceinline__ void run() {
    cta_.for_each_tile([&](typename C::Origin origin) {
      const int tokens = origin.token_end - origin.token;
      if (tokens > 0) note_sources(cta_.params.loads.sources + origin.token, tokens);
#pragma unroll 1
      for (int step = 0; step < cta_.steps; ++step, next_.advance(cta_.params.stages)) {
        cta_.header().empty[next_.stage].wait(next_.parity);
        copy(step, tokens);
        cta_.header().full[next_.stage].arrive_after_copies();
      }
    });
    if constexpr (C::kPromoted) {  // as in StageProducer::close
      cta_.header().empty[next_.stage].wait(next_.parity);
      cta_.header().full[next_.stage].arrive();
    }
    wait_for_copies();
  }

 private:
  // Among the gathering ones. Volatile, or all that follows from it would stay in registers.
  static __device__ __forceinline__ unsigned own_thread() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % (kTurnRows * kLanes);
  }
  __device__ __forceinline__ Sources* sources_of(unsigned first_row) const {
    constexpr int kBytes = C::kTokens * sizeof(uint32_t);
    static_assert(sizeof(Header<C>) + kBytes <= Cta<C>::kHeaderBytes);
    return reinterpret_cast<Sources*>(cta_.stage(0) - kBytes) + first_row;
  }

  // A warp notes only those that it will read.
  __device__ __forceinline__ void note_sources(const int* sources, int tokens) const {
    constexpr int kAllTurns = C::kTokens / kTurnRows;
    const unsigned thread = own_thread(), row = thread / kLanes;
    int found[divide_up(kAllTurns, kLanes)];
#pragma unroll
    for (int i = 0; i < kAllTurns; i += kLanes) {
      found[i / kLanes] = sources[min(int((i + thread % kLanes) * kTurnRows + row), tokens - 1)];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAllTurns; i += kLanes) {
      const unsigned turn = i + thread % kLanes;
      if (turn >= kAllTurns) break;
      sources_of(row)[turn / kTurns * kTurnRows].at[turn % kTurns] = found[i / kLanes];
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy(int step, int tokens) const {
    const Gemm& gemm = cta_.params.gemm;
    const unsigned thread = own_thread(), unit = thread % kLanes, row = thread / kLanes;
    uint32_t pitch = gemm.a.pitch * (C::kDepth * kStep / C::kStepK);  // in bytes
    const uint8_t* from =
        static_cast<const uint8_t*>(gemm.a.data) + (step * C::kDepth * kStep + unit * kUnit);
    uint32_t to =
        shared_address(token_tile(cta_, next_.stage)) + row * kStep + (unit ^ row) * kUnit;
    const Sources* batch = sources_of(row);
#pragma unroll 1
    for (; tokens > 0; tokens -= kBatchRows, to += kBatchRows * kStep, batch += kTurnRows) {
      asm volatile("" : "+l"(from), "+r"(pitch));  // so that an address is one instruction
      const Sources sources = *batch;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int down = turn * kTurnRows;
#pragma unroll
        for (int panel = 0; panel < C::kDepth; ++panel) {
          stream_words(true, (to ^ down % 8 * kUnit) + (panel * C::kTokens + down) * kStep,
                       from + uint64_t(sources.at[turn]) * pitch + panel * kStep);
        }
      }
    }
  }

  const Cta<C>& cta_;
  Cursor next_{0, 1};
};

}  // namespace qgemm
