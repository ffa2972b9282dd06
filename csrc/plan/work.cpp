#include "plan/work.h"

#include <algorithm>
#include <cmath>

#include "plan/catalogue.h"

namespace qgemm {
namespace {

// Means over the groups.
struct Spread {
  double filled;       // the share of them that have tokens
  double tiles, rows;  // that one has, with its rows in whole granules
};

// Tokens are taken to pick their groups at random, which makes each group's count Poisson.
// A group that has `room` for only so many holds no more.
Spread spread_of(double mean, int room, const Tile& tile) {
  constexpr double kWiderThanAGranule = 4096, kDeviations = 4;
  if (room && mean >= room) {
    return {1, double(divide_up(room, tile.tokens())), double(round_up(room, tile.granule()))};
  }
  if (mean > kWiderThanAGranule) return {1, mean / tile.tokens() + 0.5, mean + tile.granule() / 2};
  const double reach = kDeviations * (std::sqrt(mean) + 1);
  Spread sum{};
  double total = 0, chance = 1;
  for (int rows = std::max(0.0, mean - reach); rows <= mean + reach; chance *= mean / ++rows) {
    total += chance;
    sum.filled += chance * (rows > 0);
    const int held = room ? std::min(rows, room) : rows;
    sum.tiles += chance * divide_up(held, tile.tokens());
    sum.rows += chance * round_up(held, tile.granule());
  }
  return {sum.filled / total, sum.tiles / total, sum.rows / total};
}

double dram_bytes(const Problem& problem, double rows, double matrices) {
  const double n = problem.n, k = problem.k;
  const double code = bytes_of(problem.operands);
  double weight = problem.sparse ? code / 2 + double(kSpanBytes) / kSpan : code;
  if (problem.decoder != kNoDecoder) weight = bits_of(kDecoders[problem.decoder].element) / 8.0;
  return rows * k * code + matrices * n * k * weight + rows * n * bytes_of(problem.output);
}

}  // namespace

Work work_of(const Plan& plan, const Problem& problem) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  const Raster& raster = plan.raster;
  Work work;
  work.steps = divide_up(divide_up(problem.k, kCatalogue[plan.kernel].step()), plan.split);
  // Rows past the matrix's edge are not loaded.
  work.channels = double(problem.n) / (raster.channel_tiles() * plan.cluster_channels);
  work.width = tile.width;
  double cluster_tiles = raster.cluster_tiles();

  if (problem.groups) {
    const double rows = std::max(problem.expected_rows, 1);
    const Spread spread = spread_of(rows / problem.groups, problem.group_rows, tile);
    cluster_tiles *= std::max(1.0, problem.groups * spread.tiles);
    work.tokens = spread.rows / spread.tiles;
    if (tile.narrows()) work.width = work.tokens;
    work.stage_bytes = work.tokens * tile.token_bytes() + tile.channels() * tile.channel_bytes();
    work.weight_readers =
        std::min<double>(spread.tiles / spread.filled, kBandTokens / tile.tokens());
    work.token_readers =
        std::clamp<double>(plan.clusters / work.weight_readers, 1, raster.cluster_tiles());
    work.dram_bytes = dram_bytes(problem, rows, problem.groups * spread.filled);
  } else {
    work.tokens = double(problem.m) / (raster.token_tiles() * plan.cluster_tokens);
    work.stage_bytes = tile.stage_bytes();
    work.weight_readers = std::min(raster.band(), plan.clusters);
    work.token_readers = plan.clusters / work.weight_readers;
    work.dram_bytes = dram_bytes(problem, problem.m, 1);
  }
  work.waves = std::ceil(cluster_tiles / plan.clusters);
  work.busy = cluster_tiles * plan.cluster_size() / work.waves;
  return work;
}

}  // namespace qgemm
