// Finds a grouped product's tiles from the groups' ends, which only the device knows.
#pragma once

#include "kernels/common/scan.cuh"
#include "kernels/common/tensor_map.h"
#include "kernels/grouped/params.h"
#include "kernels/tiled/block.cuh"
#include "plan/dealing.h"

namespace qgemm::grouped {

using namespace tiled;

class Schedule {
 public:
  using Params = grouped::Params;
  struct Origin : Position {
    int token_end, group;
  };

  __device__ explicit Schedule(const Params& params) : params_(params) {}

  // Every block makes the same table, with all its threads, each for a run of groups.
  template <class C>
  __device__ __forceinline__ void make_table(const Block<C>& block) {
    table_ = reinterpret_cast<Table*>(block.scratch(C::kWarps));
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
    top = scan_block<Join::kMax>(top, table_->ends);
    int patches = 0;
#pragma unroll 1
    for (int group = first; group < last; ++group) {
      Entry entry = entries[group];
      if (!params_.problem_sizes) entry.start = top, entry.end = top = max(top, entry.end);
      patches += divide_up<unsigned>(entry.end - entry.start, C::kTokens) * params_.channel_patches;
      entries[group] = {entry.start, entry.end, patches};
    }
    const int earlier = scan_block<Join::kSum>(patches, table_->patches);
#pragma unroll 1
    for (int group = first; group < last; ++group) entries[group].patches += earlier;

    block.wait_for_barriers();
    patches_ = settle(entries[params_.groups - 1].patches);
  }

  __device__ int stage_arrivals() const { return params_.stage_arrivals; }
  __device__ int patches() const { return patches_; }
  __device__ int last_end() const { return entries()[params_.groups - 1].end; }
  __device__ int rows_in(int group) const { return entries()[group].end - entries()[group].start; }

  template <class C>
  __device__ __forceinline__ Origin origin_of(const Block<C>& block, int patch) const {
    int group = 0;  // each lane looks at the end of one span, and then within the span found
#pragma unroll 1
    for (int span = params_.groups > 1024 ? 1024 : 32; span > 0; span /= 32) {
      const int probe = min(group + (block.lane + 1) * span, params_.groups) - 1;
      group += span * __popc(__ballot_sync(~0u, entries()[probe].patches <= patch));
    }
    const int start = entries()[group].start, earlier = group ? entries()[group - 1].patches : 0;
    const Hand hand =
        deal<C::kTokens, C::kGranule>(rows_in(group), params_.channel_patches, patch - earlier);
    const int channel = (hand.channel_patch * block.cluster.y + block.place.y) * C::kChannels;
    return {{start + hand.first_token, channel}, start + hand.end_token, group};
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
    int patches;  // of this group and all before it
  };

  // An Entry for each group follows.
  struct alignas(kTableHeadBytes) Table {
    int ends[16], patches[16];  // for the scans
    int tokens[kMostStages];
  };
  static_assert(sizeof(Table) + sizeof(Entry) == table_bytes(1));

  __device__ Entry* entries() const { return reinterpret_cast<Entry*>(table_ + 1); }

  const Params& params_;
  Table* table_;
  int patches_;
};

}  // namespace qgemm::grouped
