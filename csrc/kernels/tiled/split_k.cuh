// Sums the slices of K across a cluster, through distributed shared memory.
//
// Warp w of every block sends its sums to block w % split, whose warp w adds them in the order of
// their slices. So the work of adding and writing is shared out, there is no workspace, and the
// result is the same bits each time.
#pragma once

#include "kernels/tiled/block.cuh"

namespace qgemm::tiled {

template <class C>
constexpr int kPartBytes = C::kTile.part_bytes();

// The slice whose block finishes this warp's strips, and which of its scratches is theirs.
struct Owner {
  int slice, scratch;
};

// Consumers call this while their first stage is still on its way.
template <class C>
__device__ __forceinline__ Owner prepare_to_sum(const Block<C>& block) {
  const int split = block.cluster.z;
  if (split == 1) return {0, block.warp};
  if (block.warp == 0 && block.lane == 0) {
    const int owned_warps = (C::kWarps + split - 1 - block.place.z) / split;
    block.header().parts.arrive_and_expect(owned_warps * (split - 1) * kPartBytes<C>);
  }
  __syncwarp();
  if (block.partners() == 1) cute::cluster_wait();
  const int turn = settle(block.warp / split);
  return {block.warp - turn * split, turn};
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
  Quad* inbox = reinterpret_cast<Quad*>(block.scratch(owner.scratch)) + block.lane;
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

}  // namespace qgemm::tiled
