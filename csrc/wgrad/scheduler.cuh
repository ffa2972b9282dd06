// A weight gradient's tiles: group after group, each in the order of one Raster.
#pragma once

#include "gemm/cta.cuh"
#include "wgrad/token_groups.cuh"

namespace qgemm {

struct WgradSchedule {
  TokenGroups groups;
  Raster raster;
  Divisor group_tiles;
  int64_t out_stride;
  bool accumulates;
};

class WgradScheduler {
 public:
  using Schedule = WgradSchedule;
  // As in other GEMMs, `token` is a row of `a`, and `channel` one of `b`.
  struct Origin : Position {
    int group, first_step, steps;
  };
  static constexpr bool kStatic = false;

  __device__ explicit WgradScheduler(const Schedule& schedule) : schedule_(schedule) {}

  template <class C>
  __device__ __forceinline__ void prepare(const Cta<C>& cta) {
    wait_for_predecessor();
    starts_.fill<C::kThreads>(schedule_.groups, cta.scratch(C::kWarps));
    cta.wait_for_barriers();
  }

  // Each tile has steps of its own.
  __device__ int first_step(int) const { return 0; }
  __device__ int steps(int) const { return 0; }
  __device__ int cluster_tiles() const {
    return schedule_.groups.count * schedule_.group_tiles.value();
  }

  template <class C>
  __device__ __forceinline__ Origin origin_of(const Cta<C>&, int cluster_tile) const {
    const int group = schedule_.group_tiles.divide(cluster_tile);
    const Position at = schedule_.raster.at(cluster_tile - group * schedule_.group_tiles.value());
    return {{at.token * C::kTokens, at.channel * C::kChannels},
            group,
            starts_.first_block(group),
            warp_uniform(starts_.blocks(group))};
  }

  template <class C>
  __device__ void clear_rest(const Cta<C>&) const {}

 private:
  const Schedule& schedule_;
  GroupStarts starts_;
};

}  // namespace qgemm
