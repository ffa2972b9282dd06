#include "cutlass/ptr_array/launch.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "cutlass/ptr_array/kernel.h"
#include "cutlass/ptr_array/pointers.h"
#include "sm90/device.h"
#include "sm90/launch.h"

namespace qgemm::ptr_array {
namespace {

constexpr int kMostSms = 144;  // of a whole GH100

// Cuts a table's arrays from the bytes at `next`, and moves that past them.
Table lay_out(uintptr_t& next, int64_t count) {
  const auto take = [&](int64_t bytes) {
    const uintptr_t start = round_up<uintptr_t>(next, kTensorMapBytes);
    next = start + bytes;
    return reinterpret_cast<void*>(start);
  };
  const auto cut = [&](auto*&... arrays) {
    ((arrays = static_cast<std::decay_t<decltype(arrays)>>(take(count * sizeof(*arrays)))), ...);
  };
  Table table{int(count), take(kMostSms * kTensorMapsPerCta * kTensorMapBytes), take(16),
              static_cast<int*>(take(sizeof(int)))};
  cut(table.groups, table.weights, table.tokens, table.outs, table.weight_pitches,
      table.token_pitches, table.out_pitches, table.shapes);
  return table;
}

Table table_in(void* workspace, int64_t count, bool may_be_idle) {
  auto next = reinterpret_cast<uintptr_t>(workspace);
  Table table = lay_out(next, count);
  if (!may_be_idle) table.has_work = nullptr;
  return table;
}

double tiles_of(const Group& group, int tile) {
  const int cluster = cluster_of(tile);
  return double(divide_up(group.m, tile)) * divide_up(group.n, cluster * kTileChannels) * cluster;
}

// The one that loads the fewest bytes: narrow tiles load weights again, and wide ones load padding.
int best_tile(const std::vector<Group>& groups) {
  const auto bytes = [&](int tile) {
    double sum = 0;
    for (const Group& each : groups) sum += tiles_of(each, tile) * (kTileChannels + tile) * each.k;
    return sum;
  };
  return *std::min_element(std::begin(kTileTokens), std::end(kTileTokens),
                           [&](int a, int b) { return bytes(a) < bytes(b); });
}

template <Operands kOperands, size_t... kIndices>
auto launcher(int tile, std::index_sequence<kIndices...>) {
  const std::array launchers{launch_tile<kOperands, kTileTokens[kIndices]>...};
  return launchers.at(std::find(kTileTokens, std::end(kTileTokens), tile) - kTileTokens);
}

// CTAs that run together share the longer axis's tiles, so that the shorter one's stay in L2.
void multiply(const Table& table, Operands operands, int tile, const Group& typical,
              const char* subject, cudaStream_t stream) {
  const int cluster = cluster_of(tile);
  const Grid grid{current_context().device.clusters[cluster - 1], typical.m <= typical.n};
  const bool integer = operands == Operands::kInt8;
  trace([&] {
    return std::string("ptr_array_gemm: ") + (integer ? "int8, " : "e4m3, ") +
           std::to_string(tile) + " tokens x " + std::to_string(kTileChannels) +
           " channels, swapped, " + std::to_string(grid.clusters * cluster) + " CTAs, for " +
           subject;
  });
  constexpr auto kTiles = std::make_index_sequence<std::size(kTileTokens)>();
  const auto launch =
      integer ? launcher<Operands::kInt8>(tile, kTiles) : launcher<Operands::kE4M3>(tile, kTiles);
  launch(table, grid, stream);
}

}  // namespace

int64_t workspace_bytes(int64_t count) {
  uintptr_t next = 0;
  lay_out(next, count + 1);
  return next + kTensorMapBytes;
}

void launch(const std::vector<Gemm>& gemms, void* workspace, cudaStream_t stream, int tile) {
  std::vector<Group> groups;
  for (const Gemm& gemm : gemms) {
    if (gemm.m && gemm.n) groups.push_back(group_of(gemm));
  }
  if (groups.empty()) return;
  // CTAs take tiles in turn, so each gets its share of the long ones.
  std::stable_sort(groups.begin(), groups.end(),
                   [](const Group& a, const Group& b) { return a.k > b.k; });
  const Group& largest =
      *std::max_element(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
        return double(a.m) * a.n * a.k < double(b.m) * b.n * b.k;
      });
  const Table table = table_in(workspace, groups.size(), /*may_be_idle=*/false);
  fill(table, groups, stream);
  multiply(table, gemms[0].operands, tile == kBestTile ? best_tile(groups) : tile, largest,
           "a list", stream);
}

void launch(const GroupedGemm& grouped, Taken taken, void* workspace, cudaStream_t stream,
            int tile) {
  // Two standard deviations above the mean, if tokens pick their groups at random.
  const double mean = double(grouped.expected_rows) / grouped.groups;
  Group typical = group_of(grouped.gemm);
  typical.m = std::clamp<double>(mean + 2 * std::sqrt(mean), 1, typical.m);
  const bool all = taken == Taken::kAll;
  const Table table = table_in(workspace, grouped.groups + grouped.clears_rest, !all);
  fill(table, grouped, taken, stream);
  multiply(table, grouped.gemm.operands, tile == kBestTile ? best_tile({typical}) : tile, typical,
           all ? "every group" : "any groups with strides of their own", stream);
}

}  // namespace qgemm::ptr_array
