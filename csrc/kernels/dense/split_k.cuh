// Sums the slices of K across a cluster, through distributed shared memory.
//
// Warp w of every block sends its sums to block w % split, whose warp w adds them in the order of
// their slices. So the work of adding and writing is shared out, there is no workspace, and the
// result is the same bits each time.
#pragma once

#include "kernels/dense/block.cuh"

namespace qgemm::dense {

template <class C>
constexpr int kPartBytes = C::kTile.part_bytes();

template <class C>
__device__ __forceinline__ int incoming_bytes(const Block<C>& block) {
  const int split = block.cluster.z, warps = (C::kWarps + split - 1 - block.place.z) / split;
  return warps * (split - 1) * kPartBytes<C>;
}

// The slice whose block finishes this warp's strips, and the scratch that it has for them.
struct Owner {
  int slice;
  uint8_t* scratch;
};

template <class C>
__device__ __forceinline__ Owner owner_of_warp(const Block<C>& block) {
  const int turn = settle(block.warp / block.cluster.z);
  return {int(block.warp - turn * block.cluster.z), block.scratch(turn)};
}

// Returns whether this warp now holds whole sums.
template <class C>
__device__ __forceinline__ bool sum_slices(const Block<C>& block, Owner owner,
                                           typename C::Sum (&sums)[C::kSums]) {
  struct alignas(16) Quad {
    typename C::Sum at[4];
  };
  constexpr int kQuads = C::kSums / 4;
  const int split = block.cluster.z, slice = block.place.z;
  Quad* inbox = reinterpret_cast<Quad*>(owner.scratch) + block.lane;
  Barrier& parts = block.header().parts;

  if (slice != owner.slice) {
    inbox += (slice - (slice > owner.slice)) * kQuads * 32;
    const int rank = block.rank(block.place.x, block.place.y, owner.slice);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad quad{sums[4 * q], sums[4 * q + 1], sums[4 * q + 2], sums[4 * q + 3]};
      send(rank, inbox + q * 32, reinterpret_cast<const uint4&>(quad), parts);
    }
    return false;
  }

  parts.wait(0);
#pragma unroll 1
  for (int part = 1; part < split; ++part, inbox += kQuads * 32) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad quad = inbox[q * 32];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * q + i] += quad.at[i];
    }
  }
  return true;
}

}  // namespace qgemm::dense
