#include "plan/mx.h"

#include <cmath>
#include <stdexcept>

namespace qgemm::mx {
namespace {

constexpr int kSmBytes = 228 * 1024, kReservedBytes = 1024;  // the second is for each block

// Microseconds, fitted to the times of 2776 plans of 156 dense products on an H100 SXM.
constexpr double kStart = 2.38;      // of a block, until its first step and after its last
constexpr double kLateStart = 1.01;  // if the next kernel's blocks find no room beside these
constexpr double kWait = 0.123, kShallowWait = 0.06;   // in a step; the second with only two stages
constexpr double kE2M1Slab = 0.231, kFp8Slab = 0.132;  // a warpgroup's decoding in one step
constexpr double kColumn = 0.00087;                    // its multiplying of one panel by one token
constexpr double kWriting = 0.0162;                    // its writing of one token
constexpr double kReordering = 0.0057;                 // of one panel of one token
constexpr double kMegabyte = 0.317;                    // from DRAM
constexpr double kSplit = 0.352, kSplitToken = 0.0041;  // the second for each slice of each token
// From the same fit: the share of an SM's spare room that blocks take although others have less to
// do, and the norm that joins the times of DRAM and of an SM.
constexpr double kCrowding = 0.543, kOverlap = 2.52;
// From MoE layers: experts of few tokens do better in low tiles, whose last round is less ragged.
constexpr double kCoarse = 1.1;

int room_for(int blocks) { return kSmBytes / blocks - kReservedBytes; }

// More than these only delay each block's first step.
int useful_stages(const Problem& problem, const Plan& plan, int load) {
  const int slabs_on_an_sm = std::min(load, plan.blocks) * kTiles[plan.tile].groups;
  if (problem.groups > 1 && load > plan.blocks) return slabs_on_an_sm > 3 ? 4 : 5;
  if (problem.element == Element::kE2M1 || slabs_on_an_sm > 2) return 3;
  return slabs_on_an_sm == 2 ? 4 : 6;
}

// The mean count of tiles, if each token picks its groups at random.
double token_tiles(const Problem& problem, int tokens) {
  if (problem.groups == 1) return divide_up(problem.rows, tokens);
  const double mean = double(problem.rows) / problem.groups;
  const double share = std::min(mean / problem.most_rows, 1.0);
  if (mean > 4 * tokens || share == 1) return problem.groups * (mean / tokens + 0.5);
  double tiles = 0, chance = std::pow(1 - share, problem.most_rows);
  for (int rows = 1; rows <= std::min(problem.most_rows, 8 * tokens); ++rows) {
    chance *= share / (1 - share) * (problem.most_rows - rows + 1) / rows;
    tiles += chance * divide_up(rows, tokens);
  }
  return problem.groups * tiles;
}

// Of the busiest SM, over the whole product.
int blocks_in_turn(const Problem& problem, const Plan& plan, double tiles, const Device& device) {
  const double clusters = tiles * divide_up(problem.n, kTiles[plan.tile].rows());
  return std::min(std::ceil(clusters / device.clusters[plan.split - 1] - 1e-6), 1e9);
}

double estimate(const Problem& problem, const Plan& plan, int load) {
  const Tile& tile = kTiles[plan.tile];
  const int values = step_values(problem.element), panels = values / kPanel;
  const int steps = divide_up(problem.k, values), rounds = divide_up(load, plan.blocks);
  // Blocks spread evenly only over SMs that are equally empty, which a pass before them upsets.
  const bool uneven = load > 1 || problem.staged;
  const double crowd = load + uneven * kCrowding * std::max(plan.blocks - load, 0);

  const double decoding = problem.element == Element::kE2M1 ? kE2M1Slab : kFp8Slab;
  const double work = tile.groups * (decoding + kColumn * panels * tile.tokens);
  const int reordered = problem.staged ? 0 : std::min(tile.tokens, problem.rows);
  const double step = std::max(rounds * (kWait + kShallowWait * (plan.stages < 3)) + crowd * work,
                               kReordering * rounds * panels * reordered);
  const double sm = divide_up(steps, plan.split) * step + (rounds - 1) * kStart +
                    rounds * kWriting * tile.tokens * tile.groups;
  const double used = -problem.groups * std::expm1(-1.0 * problem.rows / problem.groups);
  const double dram = kMegabyte * 1e-6 * std::max(used, 1.0) * problem.n * steps * kStep;

  const double summing = plan.split > 1 ? kSplit + kSplitToken * plan.split * tile.tokens : 0;
  const double busy = std::pow(std::pow(sm, kOverlap) + std::pow(dram, kOverlap), 1 / kOverlap);
  const bool coarse = problem.groups > 1 && tile.tokens <= 16 && tile.groups > 1;
  return kStart + busy * (coarse ? kCoarse : 1) + summing + kLateStart * (load >= plan.blocks);
}

}  // namespace

Plan choose(const Problem& problem, const Device& device, const Pin& pin) {
  const auto allows = [](int pinned, int value) { return pinned == Pin::kAny || pinned == value; };
  const int steps = divide_up(problem.k, step_values(problem.element));
  Plan best{};
  double least = INFINITY;
  for (int index = 0; index < kTileCount; ++index) {
    const Tile& tile = kTiles[index];
    const double tiles = token_tiles(problem, tile.tokens);
    for (int split = 1; split <= std::min(steps, kLargestCluster); ++split) {
      if (!device.clusters[split - 1] || !allows(pin.tile, index) || !allows(pin.split, split))
        continue;
      for (int blocks = tile.most_blocks(); blocks >= 1; --blocks) {
        Plan plan{index, split, blocks};
        const int load = blocks_in_turn(problem, plan, tiles, device);
        const int room = room_for(blocks) - tile.smem_bytes(problem.element, 0, split);
        plan.stages =
            std::min(room / tile.stage_bytes(problem.element), useful_stages(problem, plan, load));
        if (plan.stages < 2 || !allows(pin.blocks, blocks)) continue;
        const double time = estimate(problem, plan, load);
        if (time < least) best = plan, least = time;
      }
    }
  }
  if (!best.split) throw std::invalid_argument("no plan for MX weights fits the pin");
  return best;
}

int smem_bytes(Element element, const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  const int keeps_out =
      plan.blocks < tile.most_blocks() ? room_for(plan.blocks + 1) + kReservedBytes : 0;
  return std::max(tile.smem_bytes(element, plan.stages, plan.split), keeps_out);
}

std::string describe(const Plan& plan) {
  using std::to_string;
  const Tile& tile = kTiles[plan.tile];
  return "mx_gemm: " + to_string(tile.tokens) + " tokens x " + to_string(tile.rows()) +
         " channels, split " + to_string(plan.split) + ", " + to_string(plan.stages) + " stages, " +
         to_string(plan.blocks) + " an SM";
}

}  // namespace qgemm::mx
