// Finds a grouped GEMM's tiles from the groups' ends or counts, which only the device knows.
#pragma once

#include "gemm/cta.cuh"
#include "gemm/params.h"
#include "plan/group_tiles.h"
#include "sm90/scan.cuh"

namespace qgemm {

template <class Unit>
__device__ __forceinline__ void clear_rows(const Gemm& gemm, int first) {
  const int64_t size = gemm.output == Float::kFP32 ? 4 : 2;
  const int64_t units = gemm.n * size / sizeof(Unit);
#pragma unroll 1
  for (int row = first + blockIdx.x * gridDim.y + blockIdx.y; row < gemm.m;
       row += gridDim.x * gridDim.y) {
    char* const bytes = static_cast<char*>(gemm.out.data) + row * gemm.out.pitch * size;
#pragma unroll 2
    for (int64_t i = threadIdx.x % 32; i < units; i += 32) reinterpret_cast<Unit*>(bytes)[i] = {};
  }
}

class GroupedScheduler {
 public:
  using Schedule = GroupedSchedule;
  struct Origin : Position {
    int token_end, group;
  };
  static constexpr bool kStatic = false;

  __device__ explicit GroupedScheduler(const Schedule& schedule) : schedule_(schedule) {}

  // Every CTA makes the same table, with all its threads, each for a run of groups.
  template <class C>
  __device__ __forceinline__ void prepare(const Cta<C>& cta) {
    if (!schedule_.early_bounds) wait_for_predecessor();
    table_ = reinterpret_cast<Table*>(cta.scratch(C::kWarps));
    Entry* const entries = this->entries();
    const int each = divide_up(schedule_.groups, C::kThreads);
    const int first = threadIdx.x * each, last = min(first + each, schedule_.groups);

    const Gemm& gemm = cta.params.gemm;
    int top = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      if (const int32_t* sizes = schedule_.problem_sizes) {
        // The ptr-array kernel takes the groups whose strides do not match.
        const auto [start, end] = sized_rows(schedule_.bounds, sizes, group, gemm);
        entries[group] = {start, schedule_.strides.match(gemm, group) ? end : start};
      } else if (const int most = schedule_.group_rows) {
        const int64_t count = schedule_.bounds.data ? schedule_.bounds[group] : most;
        const int start = group * most;
        entries[group] = {start, start + int(max(int64_t(0), min(count, int64_t(most))))};
      } else {
        entries[group].end = top = max(int64_t(top), min(schedule_.bounds[group], int64_t(gemm.m)));
      }
    }
    top = scan_cta<Join::kMax>(top, table_->ends);
    int cluster_tiles = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      Entry entry = entries[group];
      if (!schedule_.problem_sizes && !schedule_.group_rows) {
        entry.start = top, entry.end = top = max(top, entry.end);
      }
      cluster_tiles +=
          divide_up<unsigned>(entry.end - entry.start, C::kTokens) * schedule_.channel_tiles;
      entries[group] = {entry.start, entry.end, cluster_tiles};
    }
    const int earlier = scan_cta<Join::kSum>(cluster_tiles, table_->cluster_tiles);
#pragma unroll 1
    for (int group = first; group < last; ++group) entries[group].cluster_tiles += earlier;

    cta.wait_for_barriers();
    if (schedule_.early_bounds) wait_for_predecessor();
    cluster_tiles_ = warp_uniform(entries[schedule_.groups - 1].cluster_tiles);
  }

  __device__ int first_step(int) const { return 0; }  // K is never split
  __device__ int steps(int) const { return schedule_.steps; }
  __device__ int cluster_tiles() const { return cluster_tiles_; }
  __device__ int rows_in(int group) const { return entries()[group].end - entries()[group].start; }

  template <class C>
  __device__ __forceinline__ Origin origin_of(const Cta<C>& cta, int cluster_tile) const {
    int group = 0;  // each lane looks at the end of one span, and then within the span found
#pragma unroll 1
    for (int span = schedule_.groups > 1024 ? 1024 : 32; span > 0; span /= 32) {
      const int probe = min(group + (cta.lane + 1) * span, schedule_.groups) - 1;
      group += span * __popc(__ballot_sync(~0u, entries()[probe].cluster_tiles <= cluster_tile));
    }
    const int start = entries()[group].start,
              earlier = group ? entries()[group - 1].cluster_tiles : 0;
    const WorkTile work = work_tile_at<C::kTokens, C::kGranule>(
        rows_in(group), schedule_.channel_tiles, cluster_tile - earlier);
    const int channel = (work.channel_tile * cta.cluster.y + cta.place.y) * C::kChannels;
    return {{start + work.first_token, channel}, start + work.end_token, group};
  }

  // How many tokens the operands' warp has loaded into `stage`. Its barriers guard this too.
  __device__ int& tokens_in(int stage) const { return table_->tokens[stage]; }

  template <class C>
  static __device__ int token_end(const Cta<C>&, Origin origin) {
    return origin.token_end;
  }
  static __device__ int group(Origin origin) { return origin.group; }

  // One warp of each CTA zeroes its share of the rows that lie in no group.
  template <class C>
  __device__ __forceinline__ void clear_rest(const Cta<C>& cta) const {
    if (!schedule_.clears_rest) return;
    const int first = entries()[schedule_.groups - 1].end;
    cta.params.aligned_output ? clear_rows<uint4>(cta.params.gemm, first)
                              : clear_rows<uint16_t>(cta.params.gemm, first);
  }

 private:
  struct Entry {
    int start, end;
    int cluster_tiles;  // of this group and all before it
  };

  // An Entry for each group follows.
  struct alignas(kTableHeadBytes) Table {
    int ends[16], cluster_tiles[16];  // for the scans
    int tokens[kMostStages];
  };
  static_assert(sizeof(Table) + sizeof(Entry) == table_bytes(1));

  __device__ Entry* entries() const { return reinterpret_cast<Entry*>(table_ + 1); }

  const Schedule& schedule_;
  Table* table_;
  int cluster_tiles_;
};

}  // namespace qgemm
