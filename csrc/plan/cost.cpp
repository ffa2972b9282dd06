#include "plan/cost.h"

#include <cmath>

#include "plan/catalogue.h"

namespace qgemm {

double estimate(const Plan& plan, const Problem& problem, const Device& device) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  const double waves = divide_up(plan.raster.patches(), plan.clusters);
  const double steps = divide_up(divide_up(problem.k, kStep), plan.split);
  const double blocks = plan.clusters * plan.cluster_size();
  const double sharing = std::ceil(blocks / device.sms());
  const double mma = tile.rows() / 64 * std::max(2.0 * tile.width, 64.0 + tile.width) / 1700 * sharing;
  const double l2 = blocks * kStep * (1.0 * tile.tokens() / plan.cluster_channels + 1.0 * tile.channels() / plan.cluster_tokens) / 5.5e6;
  const double sm = sharing * tile.stage_bytes() / 9e4;
  const double latency = 1.0 / (plan.stages - 1);
  const double dram = (1.0 * problem.m + problem.n) * problem.k / 3e6;
  const double loop = waves * (steps * std::max({mma, l2, sm, latency}) + 0.2);
  return 2 + std::pow(std::pow(loop, 4) + std::pow(dram, 4), 0.25) + (plan.split > 1) * (0.3 + tile.rows() * tile.width * 4 / 4e4);
}

}  // namespace qgemm
