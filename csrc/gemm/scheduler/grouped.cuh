// Finds a grouped GEMM's tiles from the groups' ends, which only the device knows.
#pragma once

#include "gemm/cta.cuh"
#include "gemm/grouped_params.h"
#include "plan/group_tiles.h"
#include "sm90/scan.cuh"
#include "sm90/tensor_map.h"

namespace qgemm::grouped {

using namespace tiled;

class Schedule {
 public:
  using Params = grouped::Params;
  struct Origin : Position {
    int token_end, group;
  };

  __device__ explicit Schedule(const Params& params) : params_(params) {}

  // Every CTA makes the same table, with all its threads, each for a run of groups.
  template <class C>
  __device__ __forceinline__ void make_table(const Cta<C>& cta) {
    table_ = reinterpret_cast<Table*>(cta.scratch(C::kWarps));
    Entry* const entries = this->entries();
    const int each = divide_up(params_.groups, C::kThreads);
    const int first = threadIdx.x * each, last = min(first + each, params_.groups);

    const auto clamp = [&](int64_t row, int least) -> int {
      return max(int64_t(least), min(row, int64_t(params_.gemm.m)));
    };
    int top = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      const int64_t bound = params_.bounds[group];
      if (const int32_t* sizes = params_.problem_sizes) {
        const int64_t rows = int64_t(sizes[3 * group]) + sizes[3 * group + 1] - params_.gemm.n;
        const int start = clamp(bound, 0);
        entries[group] = {start, clamp(start + rows, start)};
      } else {
        entries[group].end = top = clamp(bound, top);
      }
    }
    top = scan_cta<Join::kMax>(top, table_->ends);
    int cluster_tiles = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      Entry entry = entries[group];
      if (!params_.problem_sizes) entry.start = top, entry.end = top = max(top, entry.end);
      cluster_tiles +=
          divide_up<unsigned>(entry.end - entry.start, C::kTokens) * params_.channel_tiles;
      entries[group] = {entry.start, entry.end, cluster_tiles};
    }
    const int earlier = scan_cta<Join::kSum>(cluster_tiles, table_->cluster_tiles);
#pragma unroll 1
    for (int group = first; group < last; ++group) entries[group].cluster_tiles += earlier;

    cta.wait_for_barriers();
    cluster_tiles_ = warp_uniform(entries[params_.groups - 1].cluster_tiles);
  }

  __device__ int stage_arrivals() const { return params_.stage_arrivals; }
  __device__ int cluster_tiles() const { return cluster_tiles_; }
  __device__ int last_end() const { return entries()[params_.groups - 1].end; }
  __device__ int rows_in(int group) const { return entries()[group].end - entries()[group].start; }

  template <class C>
  __device__ __forceinline__ Origin origin_of(const Cta<C>& cta, int cluster_tile) const {
    int group = 0;  // each lane looks at the end of one span, and then within the span found
#pragma unroll 1
    for (int span = params_.groups > 1024 ? 1024 : 32; span > 0; span /= 32) {
      const int probe = min(group + (cta.lane + 1) * span, params_.groups) - 1;
      group += span * __popc(__ballot_sync(~0u, entries()[probe].cluster_tiles <= cluster_tile));
    }
    const int start = entries()[group].start,
              earlier = group ? entries()[group - 1].cluster_tiles : 0;
    const WorkTile work = work_tile_at<C::kTokens, C::kGranule>(
        rows_in(group), params_.channel_tiles, cluster_tile - earlier);
    const int channel = (work.channel_tile * cta.cluster.y + cta.place.y) * C::kChannels;
    return {{start + work.first_token, channel}, start + work.end_token, group};
  }

  // How many tokens the operands' warp has loaded into `stage`. Its barriers guard this too.
  __device__ int& tokens_in(int stage) const { return table_->tokens[stage]; }

  __device__ int token_end(Origin origin) const { return origin.token_end; }

  __device__ const float* channel_blocks(Origin origin) const {
    return params_.gemm.channel_blocks.data + origin.group * params_.scales_stride;
  }
  __device__ const float* channel_scale(Origin origin) const {
    const float* const first = params_.gemm.channel_scale.data;
    return first ? first + origin.group * params_.scales_stride : nullptr;
  }
  __device__ const void* bias(Origin origin) const {
    const char* const first = static_cast<const char*>(params_.gemm.bias.data);
    return first ? first + origin.group * params_.bias_bytes : nullptr;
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

  const Params& params_;
  Table* table_;
  int cluster_tiles_;
};

}  // namespace qgemm::grouped
