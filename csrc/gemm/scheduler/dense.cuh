// A dense GEMM's tiles, in the order of the plan's Raster.
#pragma once

#include "gemm/cta.cuh"
#include "gemm/params.h"

namespace qgemm {

struct DenseScheduler {
  using Schedule = DenseSchedule;
  using Origin = Position;
  static constexpr bool kStatic = true;

  const Schedule& schedule;

  __device__ int cluster_tiles() const { return schedule.raster.cluster_tiles(); }
  __device__ int first_step(int split) const {
    return split * schedule.split_steps + min(split, schedule.longer_splits);
  }
  __device__ int steps(int split) const {
    return schedule.split_steps + (split < schedule.longer_splits);
  }

  template <class C>
  __device__ Origin origin_of(const Cta<C>& cta, int cluster_tile) const {
    const Position at = schedule.raster.at(cluster_tile);
    return {int(at.token * cta.cluster.x + cta.place.x) * C::kTokens,
            int(at.channel * cta.cluster.y + cta.place.y) * C::kChannels};
  }

  template <class C>
  static __device__ int token_end(const Cta<C>& cta, Origin) {
    return cta.params.gemm.m;
  }
  static __device__ int group(Origin) { return 0; }
};

}  // namespace qgemm
