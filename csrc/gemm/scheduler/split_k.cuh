// Sums the splits of K across a cluster, through distributed shared memory.
//
// Warp w of every CTA sends its accumulators to CTA w % split, whose warp w adds them in the order
// of their splits. So the work of adding and writing is shared out, there is no workspace, and the
// result is the same bits each time.
#pragma once

#include "gemm/cta.cuh"

namespace qgemm {

template <class C>
constexpr int kPartialBytes = C::kTile.partial_bytes();

// The split whose CTA finishes this warp's strips, and which of its scratches is theirs.
struct Owner {
  int split_index, scratch;
};

// Consumers call this while their first stage is still on its way.
template <class C>
__device__ __forceinline__ Owner prepare_split_k(const Cta<C>& cta) {
  const int split = cta.cluster.z;
  if (split == 1) return {0, cta.warp};
  if (cta.warp == 0 && cta.lane == 0) {
    const int owned_warps = (C::kWarps + split - 1 - cta.place.z) / split;
    cta.header().partials_full.arrive_and_expect(owned_warps * (split - 1) * kPartialBytes<C>);
  }
  __syncwarp();
  if (cta.partners() == 1) cute::cluster_wait();
  const int turn = warp_uniform(cta.warp / split);
  return {cta.warp - turn * split, turn};
}

// Returns whether this warp now holds whole accumulators.
template <class C>
__device__ __forceinline__ bool reduce_splits(const Cta<C>& cta, Owner owner,
                                              typename C::Accumulator (&acc)[C::kAccumulators]) {
  struct alignas(16) Quad {
    typename C::Accumulator at[4];
  };
  constexpr int kQuads = C::kAccumulators / 4;
  // A quad fixes its registers' banks. In order, each of a promoted tile's sums would share a bank
  // with its partial sum, and the mainloop's additions would take half as long again.
  constexpr int kFlip = C::kPromoted;
  const int split = cta.cluster.z, split_index = cta.place.z;
  Quad* inbox = reinterpret_cast<Quad*>(cta.scratch(owner.scratch)) + cta.lane;
  Barrier& partials_full = cta.header().partials_full;

  if (split_index != owner.split_index) {
    inbox += (split_index - (split_index > owner.split_index)) * kQuads * 32;
    const int rank = cta.rank(cta.place.x, cta.place.y, owner.split_index);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      Quad quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) quad.at[i ^ kFlip] = acc[4 * q + i];
      send(rank, inbox + q * 32, reinterpret_cast<const uint4&>(quad), partials_full);
    }
    return false;
  }

  partials_full.wait(0);
#pragma unroll 1
  for (int part = 1; part < split; ++part, inbox += kQuads * 32) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad quad = inbox[q * 32];
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[4 * q + i] += quad.at[i ^ kFlip];
    }
  }
  return true;
}

}  // namespace qgemm
