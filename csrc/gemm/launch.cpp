#include "gemm/launch.h"

#include <algorithm>

#include "cutlass/collective.h"
#include "gemm/params.h"
#include "sm90/device.h"

namespace qgemm {
namespace {

using DenseParams = KernelParams<DenseSchedule, DenseLoads>;

// The weights that a dense CTA fetches early. More delay its own first loads.
constexpr int kEarlyBytes = 16384;

template <Operands kOperands>
auto cutlass_launcher(const KernelSpec& kernel) {
  const Float output = kernel.output;
  if (kernel.tile.extended) {
    constexpr Float kOther = is_fp8(kOperands) ? Float::kE4M3 : Float::kFP32;
    return output == Float::kBF16 ? collective::launch<kOperands, Float::kBF16, true>
                                  : collective::launch<kOperands, kOther, true>;
  }
  return output == Float::kBF16   ? collective::launch<kOperands, Float::kBF16, false>
         : output == Float::kFP16 ? collective::launch<kOperands, Float::kFP16, false>
                                  : collective::launch<kOperands, Float::kFP32, false>;
}

void launch_cutlass(const Gemm& gemm, collective::Batch batch, const Plan& plan,
                    cudaStream_t stream) {
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const auto launcher = kernel.operands == Operands::kInt8
                            ? cutlass_launcher<Operands::kInt8>(kernel)
                            : cutlass_launcher<Operands::kE4M3>(kernel);
  launcher(gemm, batch, plan, stream);
}

bool starts_on_16_bytes(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

// `share` counts its columns in bytes.
Shares describe_operand(Rows<const void> codes, int code_bytes, Box shape, Box share,
                        OperandMaps& maps) {
  const int edge_rows = std::max(1, shape.rows % share.rows), columns = share.columns / code_bytes;
  maps.whole = describe_matrix(codes.data, code_bytes, shape, codes.pitch, {share.rows, columns});
  maps.edge = describe_matrix(codes.data, code_bytes, shape, codes.pitch, {edge_rows, columns});
  return {share.rows, shape.rows / share.rows, edge_rows, shape.rows - edge_rows};
}

// Of a row, in the elements of their tensor map: a mixed-input one counts bytes.
int weight_columns(const Gemm& gemm, const Tile& tile) {
  return tile.mixed() ? gemm.mixed.row_bytes : gemm.k >> tile.sparse;
}

template <class Params>
void describe_scales(Params& params, const Gemm& gemm, int groups, const Plan& plan) {
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const ScaleRecords& records = gemm.mixed.scales;
  const bool gated = gemm.epilogue.gated;
  const Box box{int(divide_up<int64_t>(kernel.step(), records.span)),
                kernel.tile.channels() >> gated};
  const int row_bytes = box.columns * records.record_bytes;
  params.maps.scales =
      describe_records(records.data, records.record_bytes, groups,
                       {records.rows, round_up(gemm.n, kStripRows)}, records.pitch, box);
  ScaleLoads& loads = params.loads.scales;
  loads = {__builtin_ctzll(records.span), box.rows * row_bytes << gated, records.type,
           records.record_bytes, gated ? kernel.tile.scale_bytes() / 2 : 8 * records.record_bytes};
  for (int i = 0; i < int(std::size(loads.offsets)); ++i) {
    loads.offsets[i] = (i * kDecoders[kernel.decoder].span >> loads.span_shift) * row_bytes;
  }
}

template <class Params>
void launch_dense(Params& params, const Gemm& gemm, const Plan& plan, cudaStream_t stream) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  const int code_bytes = bytes_of(gemm.operands);
  DenseLoads& loads = params.loads;
  loads.tokens =
      describe_operand(gemm.a, code_bytes, {gemm.m, gemm.k},
                       {tile.tokens() / plan.cluster_channels, kStep}, params.maps.tokens);
  loads.weights = describe_operand(
      gemm.b, tile.mixed() ? 1 : code_bytes, {gemm.n, weight_columns(gemm, tile)},
      {tile.channels() / plan.cluster_tokens, tile.weight_bytes()}, params.maps.weights);
  const BlockScales& scales = gemm.token_blocks;
  // A ragged last quad would be read whole, past the end of the last column.
  loads.scales_in_quads =
      scales.stride == 1 && (gemm.m | scales.k_stride) % 4 == 0 && starts_on_16_bytes(scales.data);
  loads.same_tokens = 0;
  for (int y = 0; y < plan.cluster_channels; ++y) loads.same_tokens |= 1 << y * plan.cluster_tokens;
  loads.weights_read_once = plan.raster.token_tiles() == 1;
  loads.early_steps = tile.mixed() && !loads.weights_read_once
                          ? 0
                          : divide_up(kEarlyBytes, loads.weights.rows * tile.weight_bytes());
  params.schedule = schedule_of(gemm, plan);
  launch_kernel(params, gemm, 0, plan, stream);
}

template <class Params>
void launch_grouped(Params& params, const GroupedGemm& grouped, const Plan& plan,
                    cudaStream_t stream) {
  constexpr int64_t kLargestPitch = int64_t(1) << 38;  // of floats, for TMA
  const Gemm& gemm = grouped.gemm;
  const Tile& tile = kCatalogue[plan.kernel].tile;
  params.schedule = schedule_of(grouped, plan);
  const int steps = params.schedule.steps, code_bytes = bytes_of(gemm.operands);
  const BlockScales& scales = gemm.token_blocks;
  static_cast<GroupedLoads&>(params.loads) = {
      grouped.sources, 1 + (grouped.sources ? 32 * gathering_warps(tile.promoted) : 0),
      scales.data && !tile.swapped && scales.k_stride == 1 && !scales.group_stride &&
          scales.stride % 4 == 0 && scales.stride >= steps && scales.stride < kLargestPitch &&
          starts_on_16_bytes(scales.data)};
  const Box shape{gemm.n, weight_columns(gemm, tile)};
  const Box box{tile.channels(), tile.weight_bytes()};
  params.maps.weights =
      gemm.epilogue.gated
          ? describe_zipped_stack(gemm.b.data, grouped.groups, grouped.weights_stride, shape,
                                  gemm.b.pitch, box, tile.zipped_rows())
          : describe_stack(gemm.b.data, grouped.groups, grouped.weights_stride, shape, gemm.b.pitch,
                           box);
  for (int i = 0; i < tile.tokens() / tile.granule(); ++i) {
    const Box share{(i + 1) * tile.granule() / plan.cluster_channels, kStep / code_bytes};
    params.maps.tokens[i] =
        describe_matrix(gemm.a.data, code_bytes, {gemm.m, gemm.k}, gemm.a.pitch, share);
  }
  if (params.loads.scales_in_quads) {
    params.maps.scale_rows =
        describe_floats(scales.data, {gemm.m, steps}, scales.stride, {tile.tokens(), 4});
  }
  launch_kernel(params, gemm, grouped.groups, plan, stream);
}

}  // namespace

Problem problem_of(const Gemm& gemm) {
  Problem problem{gemm.m, gemm.n, gemm.k, gemm.operands, gemm.output};
  const bool exact = gemm.operands == Operands::kInt8;
  problem.promoted = gemm.token_blocks.data || (!gemm.fast_accum && !exact);
  problem.aligned_output = gemm.aligned_output();
  problem.extended = gemm.is_extended();
  problem.plain_epilogue = collective::has_tree(gemm, problem.extended);
  problem.decoder = gemm.mixed.decoder;
  problem.invariant = batch_invariant.load(std::memory_order_relaxed);
  return problem;
}

Problem problem_of(const SparseGemm& sparse) {
  Problem problem = problem_of(sparse.gemm);
  problem.sparse = true;
  return problem;
}

Problem problem_of(const GroupedGemm& grouped) {
  Problem problem = problem_of(grouped.gemm);
  problem.groups = grouped.groups;
  problem.expected_rows = grouped.expected_rows;
  problem.extended = grouped.is_extended();
  problem.requantized = problem.promoted && grouped.gemm.epilogue.gated;
  if (grouped.group_rows) {
    const bool full = !grouped.bounds.data;
    problem.group_rows = grouped.group_rows;
    problem.plain_epilogue = full && collective::has_tree(grouped.gemm, /*extended=*/true);
    if (full) problem.expected_rows = problem.m;
  }
  return problem;
}

const Plan& plan_for(const Problem& problem) {
  const Context& context = current_context();
  if (prefers_collectives) {
    thread_local Plan collective;
    for (const Plan& plan : candidates(problem, context.device)) {
      if (kCatalogue[plan.kernel].family == Family::kCutlass) return collective = plan;
    }
  }
  return PlanCache::get(problem, context.index, context.device);
}

void launch(const Gemm& gemm, const Plan& plan, cudaStream_t stream) {
  trace([&] { return describe(plan); });
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  if (kernel.family == Family::kCutlass) return launch_cutlass(gemm, {}, plan, stream);
  if (kernel.tile.mixed()) {
    KernelParams<DenseSchedule, MixedLoads<DenseLoads>> params;
    describe_scales(params, gemm, 1, plan);
    return launch_dense(params, gemm, plan, stream);
  }
  DenseParams params;
  launch_dense(params, gemm, plan, stream);
}

void launch(const SparseGemm& sparse, const Plan& plan, cudaStream_t stream) {
  trace([&] { return describe(plan); });
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const Box share{kernel.tile.channels() / plan.cluster_tokens / kStripRows, kernel.step() / kSpan};
  DenseParams params;
  params.maps.positions =
      describe_positions(sparse.positions, sparse.rows() / kStripRows, sparse.spans(), share);
  launch_dense(params, sparse.gemm, plan, stream);
}

void launch(const GroupedGemm& grouped, const Plan& plan, cudaStream_t stream) {
  trace([&] {
    return describe(plan) + (grouped.sources ? ", gathering" : "") +
           (grouped.gemm.epilogue.gated ? ", gated" : "");
  });
  if (kCatalogue[plan.kernel].family == Family::kCutlass) {
    return launch_cutlass(grouped.gemm, {grouped.groups, grouped.weights_stride}, plan, stream);
  }
  if (kCatalogue[plan.kernel].tile.mixed()) {
    KernelParams<GroupedSchedule, MixedLoads<GroupedLoads>> params;
    describe_scales(params, grouped.gemm, grouped.groups, plan);
    return launch_grouped(params, grouped, plan, stream);
  }
  KernelParams<GroupedSchedule, GroupedLoads> params;
  launch_grouped(params, grouped, plan, stream);
}

}  // namespace qgemm
