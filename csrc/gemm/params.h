// What the host hands to a Kernel: a part for its scheduler, one for its mainloop, and the GEMM.
#pragma once

#include "gemm/gemm.h"
#include "gemm/instances.h"
#include "plan/catalogue.h"
#include "plan/plan.h"
#include "sm90/launch.h"
#include "sm90/tensor_map.h"

namespace qgemm {

struct DenseSchedule {
  Raster raster;
  int split_steps, longer_splits;  // of K; the first few splits take one step more
};

struct GroupedSchedule {
  Indices bounds;
  const int32_t* problem_sizes;
  int groups, group_rows, channel_tiles, steps;
  bool clears_rest, early_bounds;
  RowStrides strides;
};

// An operand's rows are cut into shares. Each CTA that uses a tile loads one share of it for all.
// TMA is several times slower at filling rows past the matrix's edge than at loading real ones, so
// a share that does not fit uses a shorter box, and leaves stale rows whose results nobody writes.
struct Shares {
  int rows;       // in a whole share
  int whole;      // how many fit in the matrix
  int edge_rows;  // what is left after those, or 1 if nothing is
  int last_row;   // where a box of that height may start at the latest
};

struct OperandMaps {
  CUtensorMap whole, edge;
};

struct DenseLoads {
  Shares tokens, weights;
  int same_tokens;  // a bit for each CTA of a cluster that has CTA 0's tokens
  int early_steps;  // of weights, that a CTA fetches into L2 before it waits for the kernel before
  bool weights_read_once;
  bool scales_in_quads;  // tokens' block scales can be read 16 bytes at a time

  struct Maps {
    OperandMaps tokens, weights;
    CUtensorMap positions;  // of sparse weights
  };
};

struct GroupedLoads {
  const int* sources;
  int stage_arrivals;
  bool scales_in_quads;  // `scale_rows` describes the tokens' block scales

  struct Maps {
    CUtensorMap weights, scale_rows;
    CUtensorMap tokens[kMostGranules];  // a CTA's share of one granule, of two, and so on
  };
};

// How a stage's records of scales lie in shared memory. Offsets count bytes.
struct ScaleLoads {
  int span_shift, stage_bytes;
  ScaleType type;
  int record_bytes;
  int second_row;  // from a thread's first record to that of its other channel
  int offsets[8];  // of the row of records for each of the decoder's own spans
};

template <class Plain>
struct MixedLoads : Plain {
  ScaleLoads scales;

  struct Maps : Plain::Maps {
    CUtensorMap scales;
  };
};

// The producer warps that are free to gather tokens.
QGEMM_PORTABLE constexpr int gathering_warps(bool promoted) { return promoted ? 1 : 2; }

// What a CTA needs for its first load comes first, in few lines of the constant cache.
template <class Schedule, class Loads>
struct KernelParams {
  Schedule schedule;
  int stages;
  Loads loads;
  bool aligned_output;  // and 16-bit
  int warp_scratch_bytes;
  Promotion promotion;
  int lead;
  Gemm gemm;
  typename Loads::Maps maps;
  CUtensorMap chunks;  // of the output, for a promoted kernel if it is aligned
};

inline DenseSchedule schedule_of(const Gemm& gemm, const Plan& plan) {
  const int steps = divide_up(gemm.k, kCatalogue[plan.kernel].step());
  return {plan.raster, steps / plan.split, steps % plan.split};
}

inline GroupedSchedule schedule_of(const GroupedGemm& grouped, const Plan& plan) {
  const int steps = divide_up(grouped.gemm.k, kCatalogue[plan.kernel].step());
  return {grouped.bounds,      grouped.problem_sizes,       grouped.groups,
          grouped.group_rows,  plan.raster.channel_tiles(), steps,
          grouped.clears_rest, grouped.early_bounds,        grouped.strides};
}

// A requantized tile leaves through one slot a warp, and the other slots' room goes to stages.
inline int stages_of(const Gemm& gemm, const Plan& plan) {
  if (!gemm.out_scales.data) return plan.stages;
  const Tile& tile = kCatalogue[plan.kernel].tile;
  const int freed = tile.warps() * (tile.slots() - 1) * kChunkBytes;
  return std::min(plan.stages + freed / tile.stage_bytes(), tile.most_stages());
}

// Fills in all but the `schedule`, `loads` and `maps` of `params`, and launches the plan's kernel.
template <class Params>
void launch_kernel(Params& params, const Gemm& gemm, int groups, const Plan& plan,
                   cudaStream_t stream) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  params.gemm = gemm;
  params.stages = stages_of(gemm, plan);
  params.promotion = plan.promotion;
  params.lead = plan.lead;
  params.warp_scratch_bytes =
      gemm.out_scales.data ? kChunkBytes : tile.warp_scratch_bytes(plan.split);
  params.aligned_output = gemm.aligned_output() && bytes_of(gemm.output) == 2;
  if (tile.promoted && params.aligned_output) {
    const Box chunk =
        tile.swapped ? Box{kChunkColumns, kStripRows} : Box{kStripRows, kChunkColumns};
    params.chunks = describe_matrix(gemm.out.data, 2, {gemm.m, gemm.n}, gemm.out.pitch, chunk);
  }
  const dim3 cluster(plan.cluster_tokens, plan.cluster_channels, plan.split);
  const dim3 grid(plan.clusters * cluster.x, cluster.y, cluster.z);
  const int smem_bytes = tile.smem_bytes(plan.stages, plan.split) + table_bytes(groups);
  launch_dependent(ready_kernel(plan.kernel),
                   {grid, dim3(tile.threads()), stream, cluster, smem_bytes}, &params);
}

}  // namespace qgemm
