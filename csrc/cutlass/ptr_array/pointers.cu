#include <algorithm>

#include "cutlass/ptr_array/pointers.h"
#include "gemm/strided.cuh"
#include "sm90/dependent.cuh"
#include "sm90/device.h"
#include "sm90/launch.h"
#include "sm90/scan.cuh"

namespace qgemm::ptr_array {
namespace {

using strided::kThreads;
constexpr int kPlainCtasPerSm = 2;

struct Listed {
  static constexpr int kMost = 32;
  Table table;
  int first, count;
  Group groups[kMost];
};
static_assert(sizeof(Listed) <= 4096, "drivers before CUDA 12.1 take no larger arguments");

__global__ void fill_from_list(const __grid_constant__ Listed listed) {
  wait_for_predecessor();
  const int index = threadIdx.x;
  if (index < listed.count) listed.table.set(listed.first + index, listed.groups[index]);
}

struct Stacked {
  Table table;
  GroupedGemm grouped;
  Taken taken;
};

__device__ bool suits_tma(const strided::Walks& walks, int rows, int channels) {
  const auto is_pitch = [](int64_t bytes) { return bytes % 16 == 0 && bytes < Group::kPitchLimit; };
  return is_pitch(walks.a.stride) && is_pitch(walks.b.stride) && walks.a.holds_apart(rows) &&
         walks.b.holds_apart(channels) && walks.out.holds_apart(rows);
}

__device__ bool needs_plain_loops(const GroupedGemm& grouped, int index) {
  if (grouped.strides.match(grouped.gemm, index)) return false;
  const auto [start, end] = sized_rows(grouped.bounds, grouped.problem_sizes, index, grouped.gemm);
  return end > start &&
         !suits_tma(strided::walks_of(grouped, index, start), end - start, grouped.gemm.n);
}

__device__ Group group_at(const GroupedGemm& grouped, int index, RowRange rows) {
  const auto advance = [](const void* data, int64_t elements, Float type) -> const void* {
    return data ? static_cast<const char*>(data) + elements * bytes_of(type) : nullptr;
  };
  const EpilogueParams& inputs = grouped.gemm.epilogue;
  const auto [a, b, out] = strided::walks_of(grouped, index, rows.start);
  Group group = group_of(grouped.gemm);
  group.m = rows.end - rows.start;
  group.a = static_cast<const char*>(group.a) + a.start, group.a_pitch = a.stride;
  group.b = static_cast<const char*>(group.b) + b.start, group.b_pitch = b.stride;
  group.out = static_cast<char*>(group.out) + out.start * bytes_of(group.output);
  group.out_pitch = out.stride;
  group.token_scale.data =
      advance(group.token_scale.data, rows.start * inputs.token_scale.stride, Float::kFP32);
  group.channel_scale.data =
      advance(group.channel_scale.data, index * inputs.channel_scale.group_stride, Float::kFP32);
  group.bias.data = advance(group.bias.data, index * inputs.bias.group_stride, group.bias_type);
  return group;
}

// The usual case, for which no table is needed. A whole CTA asks.
__device__ bool all_strides_match(const GroupedGemm& grouped) {
  bool all = true;
  for (int index = threadIdx.x; index < grouped.groups; index += kThreads) {
    all &= grouped.strides.match(grouped.gemm, index);
  }
  return __syncthreads_and(all);
}

// Each thread of one CTA writes a run of groups.
__device__ void write_table(const Stacked& stacked) {
  __shared__ int totals[kThreads / 32];
  const GroupedGemm& grouped = stacked.grouped;
  const Gemm& gemm = grouped.gemm;
  const int each = divide_up(grouped.groups, kThreads);
  const int first = threadIdx.x * each, last = min(first + each, grouped.groups);
  const auto end_of = [&](int index, int start) -> int {
    return max(int64_t(start), min(grouped.bounds[index], int64_t(gemm.m)));
  };

  int top = 0;
  if (!grouped.problem_sizes) {
    for (int index = first; index < last; ++index) top = end_of(index, top);
    top = scan_cta<Join::kMax>(top, totals);
  }
  bool has_work = false;
  for (int index = first; index < last; ++index) {
    RowRange rows = grouped.problem_sizes
                        ? sized_rows(grouped.bounds, grouped.problem_sizes, index, gemm)
                        : RowRange{top, end_of(index, top)};
    top = rows.end;
    const bool is_taken = stacked.taken == Taken::kAll || !grouped.strides.match(gemm, index);
    if (!is_taken || needs_plain_loops(grouped, index)) rows.end = rows.start;
    has_work |= rows.end > rows.start;
    stacked.table.set(index, group_at(grouped, index, rows));
  }
  if (grouped.clears_rest && threadIdx.x == kThreads - 1) {
    Group rest = group_at(grouped, 0, {top, gemm.m});
    rest.k = 0, rest.token_scale = rest.channel_scale = rest.bias = {};
    stacked.table.set(grouped.groups, rest);
  }
  has_work = __syncthreads_or(has_work);
  if (stacked.table.has_work && threadIdx.x == 0) *stacked.table.has_work = has_work;
}

template <class Code, class Accumulator>
__global__ void __launch_bounds__(kThreads, kPlainCtasPerSm)
    fill_from_stack(const __grid_constant__ Stacked stacked) {
  const GroupedGemm& grouped = stacked.grouped;
  wait_for_predecessor();
  if (stacked.taken == Taken::kStrided && all_strides_match(grouped)) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *stacked.table.has_work = 0;
    return;
  }
  if (blockIdx.x == 0) write_table(stacked);
  bool any = false;
  for (int index = threadIdx.x; index < grouped.groups; index += kThreads) {
    any |= needs_plain_loops(grouped, index);
  }
  if (!__syncthreads_or(any)) return;
  for (int index = 0; index < grouped.groups; ++index) {
    if (needs_plain_loops(grouped, index))
      strided::multiply_group<Code, Accumulator>(grouped, index);
  }
}

}  // namespace

void fill(const Table& table, const std::vector<Group>& groups, cudaStream_t stream) {
  Listed listed{table};
  for (; listed.first < table.count; listed.first += Listed::kMost) {
    listed.count = std::min(Listed::kMost, table.count - listed.first);
    std::copy_n(&groups[listed.first], listed.count, listed.groups);
    launch_dependent(reinterpret_cast<const void*>(fill_from_list), {1, Listed::kMost, stream},
                     &listed);
  }
}

void fill(const Table& table, const GroupedGemm& grouped, Taken taken, cudaStream_t stream) {
  const auto kernel = grouped.gemm.operands == Operands::kInt8
                          ? fill_from_stack<int8_t, int>
                          : fill_from_stack<__nv_fp8_e4m3, float>;
  const dim3 grid(grouped.strides.a.data ? kPlainCtasPerSm * current_context().device.sms() : 1);
  const Stacked stacked{table, grouped, taken};
  launch_dependent(reinterpret_cast<const void*>(kernel), {grid, kThreads, stream}, &stacked);
}

}  // namespace qgemm::ptr_array
