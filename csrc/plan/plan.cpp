#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "plan/catalogue.h"
#include "plan/cost.h"

namespace qgemm {
namespace {

struct Cluster {
  int tokens, channels, split;
};

constexpr Cluster kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {2, 2, 1}, {4, 1, 1},
                                 {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 8}, {2, 1, 2}};
// Beside 2:4 weights, tokens are more of the traffic, so this one shares them more widely.
constexpr Cluster kSparseCluster = {1, 4, 1};
constexpr Cluster kMixedClusters[] = {{1, 1, 1}, {1, 2, 1}, {1, 4, 1}, {1, 1, 2},
                                      {1, 1, 3}, {1, 1, 4}, {1, 1, 6}, {1, 2, 2}};
constexpr Cluster kGroupedClusters[] = {{1, 1, 1}, {1, 2, 1}};
constexpr Cluster kCutlassCluster = {2, 1, 1};
constexpr int kCutlassStages = 6;

// The FP8 products that the tensor cores sum between two promotions. On an H100, a sum of positive
// ones loses 0.6% of itself at 512, 1.5% at 1024, 3.4% at 2048 and 7% at 4096.
constexpr int kPromotionTerms = 1024, kStagger = 4;
// A packed high part leaves up to 2^-8 of the sum in the accumulator, which must stay well below
// what one run adds.
constexpr int kMostPackedTerms = 64 * kPromotionTerms;

// Half of a sparse row is zeros, which the tensor cores skip.
int terms_in(int k, const KernelSpec& kernel) { return kernel.tile.sparse ? k / 2 : k; }

Promotion promotion_of(const KernelSpec& kernel, const Problem& problem, const Pin& pin) {
  const int terms = pin.promotion_terms == Pin::kAny ? kPromotionTerms : pin.promotion_terms;
  const int interval = std::max(1, terms / terms_in(kernel.step(), kernel));
  const int stagger = pin.stagger != Pin::kAny ? pin.stagger : problem.invariant ? 0 : kStagger;
  return {interval, std::clamp(stagger, 0, interval / kernel.tile.warpgroups)};
}

// Only with a step for each stage can the first warpgroup never get a whole tile ahead.
int lead_of(const Plan& plan, const Problem& problem) {
  constexpr int kLead = 2;  // fewer than any plan's stages
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const int steps = divide_up(problem.k, kernel.step()) / plan.split;
  return kernel.tile.leads() && steps >= plan.stages ? kLead : 0;
}

bool has_e5m2(Operands operands) { return is_fp8(operands) && operands != Operands::kE4M3; }

// Tiles of any shape add the same terms in the same order, if they promote at the same steps and
// into float32, and K is not split.
bool sums_as_others_do(const KernelSpec& kernel, const Problem& problem) {
  if (kernel.family == Family::kCutlass) return false;
  if (has_e5m2(problem.operands)) return kernel.tile.promoted;
  return !kernel.packs_high_part() || terms_in(problem.k, kernel) <= kPromotionTerms;
}

bool serves(const KernelSpec& kernel, const Problem& problem) {
  const bool extended = kernel.tile.extended, cutlass = kernel.family == Family::kCutlass;
  const bool takes_batch = cutlass && extended && problem.group_rows;
  if (extended != problem.extended && !takes_batch) return false;
  if (problem.invariant && !sums_as_others_do(kernel, problem)) return false;
  if (kernel.packs_high_part() && terms_in(problem.k, kernel) > kMostPackedTerms) return false;
  if (kernel.operands != problem.operands ||
      (kernel.tile.grouped || takes_batch) != (problem.groups > 0))
    return false;
  if (kernel.decoder != problem.decoder) return false;
  if (kernel.tile.sparse || problem.sparse) return kernel.tile.sparse == problem.sparse;
  if (cutlass) {
    return !problem.promoted && problem.aligned_output && problem.plain_epilogue &&
           (extended ? bytes_of(kernel.output) == bytes_of(problem.output)
                     : kernel.output == problem.output);
  }
  // E5M2 has few tiles to pick from.
  return kernel.tile.promoted == problem.promoted ||
         (has_e5m2(problem.operands) && kernel.tile.promoted);
}

// Each CTA loads an equal share of a multicast tile, in whole swizzle atoms of 8 rows. Positions
// come in whole strips.
bool divides(const Tile& tile, const Cluster& cluster) {
  return tile.tokens() % (8 * cluster.channels) == 0 &&
         tile.channels() % ((tile.sparse ? kStripRows : 8) * cluster.tokens) == 0;
}

// `plan` with as many stages as fit, if that is enough.
std::optional<Plan> with_stages(Plan plan, const Problem& problem) {
  const Tile& tile = kCatalogue[plan.kernel].tile;
  if (plan.occupancy != Occupancy::kAlone && !tile.fits_twice()) return {};
  const int budget = plan.occupancy == Occupancy::kAlone ? kWholeSm : kHalfSm;
  const int taken = tile.smem_bytes(0, plan.split) + table_bytes(problem.groups);
  plan.stages = std::min((budget - taken) / tile.stage_bytes(), tile.most_stages());
  if (plan.stages < 3) return {};
  return plan;
}

// The clusters that run at once.
int room_for(const Cluster& cluster, Occupancy occupancy, const Device& device) {
  const int size = cluster.tokens * cluster.channels * cluster.split;
  return device.clusters[size - 1] * (occupancy == Occupancy::kPaired ? 2 : 1);
}

std::optional<Plan> lay_out_groups(int index, const Cluster& cluster, Occupancy occupancy,
                                   const Problem& problem, const Device& device) {
  const Tile& tile = kCatalogue[index].tile;
  const Raster raster(1, divide_up(problem.n, tile.channels() * cluster.channels));
  const int64_t most_tiles = std::min(problem.m, problem.m / tile.tokens() + problem.groups);
  const int room = room_for(cluster, occupancy, device);
  const int clusters = std::min<int64_t>(room, most_tiles * raster.cluster_tiles());
  if (clusters == 0) return {};
  return with_stages({index, 1, cluster.channels, 1, occupancy, 0, clusters, raster}, problem);
}

std::optional<Plan> lay_out(int index, const Cluster& cluster, Occupancy occupancy,
                            const Problem& problem, const Device& device) {
  const Tile& tile = kCatalogue[index].tile;
  const int steps = divide_up(problem.k, kCatalogue[index].step());
  if (!divides(tile, cluster) || cluster.split > (tile.consumers > 1 ? 1 : steps)) return {};

  if (cluster.split > 1 && problem.invariant && problem.operands != Operands::kInt8) return {};

  const int token_tiles = divide_up(problem.m, tile.tokens() * cluster.tokens);
  const int channel_tiles = divide_up(problem.n, tile.channels() * cluster.channels);
  // L2 merges reads of a line only if many SMs make them at once, so where weights are multicast
  // and tokens are not, a band half as tall was 10% faster.
  const int band_tokens = cluster.tokens > cluster.channels ? kBandTokens / 2 : kBandTokens;
  const int bands = std::max(1, (problem.m + band_tokens / 2) / band_tokens);
  const Raster raster(token_tiles, channel_tiles, divide_up(token_tiles, bands));
  Plan plan{index, cluster.tokens, cluster.channels, cluster.split, occupancy, 0, 0, raster};

  const int room = room_for(cluster, occupancy, device);
  if (room == 0 || (occupancy == Occupancy::kPaired && raster.cluster_tiles() <= room / 2))
    return {};
  const int waves = divide_up(raster.cluster_tiles(), room);
  if (cluster.split > 1 && waves > 1) return {};  // a CTA receives split-K partials only once
  plan.clusters = divide_up(raster.cluster_tiles(), waves);
  return with_stages(plan, problem);
}

// CUTLASS's grid has the tiles of each matrix in turn.
std::optional<Plan> lay_out_batch(int index, const Cluster& cluster, Occupancy occupancy,
                                  const Problem& problem, const Device& device) {
  Problem matrix = problem;
  matrix.m = problem.group_rows, matrix.groups = 0;
  std::optional<Plan> plan = lay_out(index, cluster, occupancy, matrix, device);
  if (plan) {
    const int64_t tiles = int64_t(problem.groups) * plan->raster.cluster_tiles();
    plan->clusters = std::min<int64_t>(room_for(cluster, occupancy, device), tiles);
  }
  return plan;
}

// What `choose` minimises. A plan for masked groups must do well however full they are, so it has
// the geometric mean of its times from a few rows a group up to the most that are usual.
double score(const Plan& plan, Problem problem, const Device& device) {
  constexpr int kFewRows = 4, kMostUsualRows = 1024;
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  // The costs are not fitted to the extended trees, which serve only on request.
  if (kernel.family == Family::kCutlass && kernel.tile.extended) return HUGE_VAL;
  if (!problem.group_rows || problem.expected_rows) return estimate(plan, problem, device);
  double sum = 0;
  int rows = std::min(problem.group_rows, kMostUsualRows);
  do {
    problem.expected_rows = rows * problem.groups;
    sum += std::log(estimate(plan, problem, device));
  } while ((rows /= 2) >= kFewRows);
  return sum;
}

bool allows(int pinned, int value) { return pinned == Pin::kAny || pinned == value; }

}  // namespace

std::vector<Plan> candidates(const Problem& problem, const Device& device, const Pin& pin) {
  std::vector<Plan> plans;
  const auto consider = [&](int index, const Cluster& cluster, Occupancy occupancy) {
    if (!allows(pin.cluster_tokens, cluster.tokens) || !allows(pin.split, cluster.split) ||
        !allows(pin.cluster_channels, cluster.channels) || !allows(pin.occupancy, int(occupancy))) {
      return;
    }
    const auto arrange = kCatalogue[index].tile.grouped ? lay_out_groups
                         : problem.groups               ? lay_out_batch
                                                        : lay_out;
    if (auto plan = arrange(index, cluster, occupancy, problem, device)) {
      if (kCatalogue[index].family == Family::kCutlass) plan->stages = kCutlassStages;
      plan->promotion = promotion_of(kCatalogue[index], problem, pin);
      plan->lead = lead_of(*plan, problem);
      plans.push_back(*plan);
    }
  };

  for (int index = 0; index < kKernelCount; ++index) {
    if (!allows(pin.kernel, index) || !serves(kCatalogue[index], problem)) continue;
    if (kCatalogue[index].family == Family::kCutlass) {
      consider(index, kCutlassCluster, Occupancy::kAlone);
      continue;
    }
    const auto under_any_occupancy = [&](const auto& clusters) {
      for (const Cluster& cluster : clusters) {
        for (auto occupancy : {Occupancy::kAlone, Occupancy::kRoomForNext, Occupancy::kPaired}) {
          consider(index, cluster, occupancy);
        }
      }
    };
    if (problem.groups || problem.decoder != kNoDecoder) {
      problem.groups ? under_any_occupancy(kGroupedClusters) : under_any_occupancy(kMixedClusters);
      continue;
    }
    for (const Cluster& cluster : kClusters) {
      for (auto occupancy : {Occupancy::kAlone, Occupancy::kRoomForNext}) {
        consider(index, cluster, occupancy);
      }
    }
    if (problem.sparse) consider(index, kSparseCluster, Occupancy::kAlone);
  }
  return plans;
}

Plan choose(const Problem& problem, const Device& device, const Pin& pin) {
  std::optional<Plan> best;
  double least = 0;
  for (const Plan& plan : candidates(problem, device, pin)) {
    const double time = score(plan, problem, device);
    if (!best || time < least) best = plan, least = time;
  }
  if (!best) throw std::invalid_argument("no plan for this GEMM matches the pin");
  return *best;
}

std::string describe(const Plan& plan) {
  constexpr const char* kOperands[] = {"e4m3", "int8", "e4m3 x e5m2", "e5m2 x e4m3",
                                       "e5m2", "fp16", "bf16"};
  constexpr const char* kFamilies[] = {"dense_gemm", "cutlass_gemm", "grouped_gemm", "sparse_gemm"};
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const Tile& tile = kernel.tile;
  std::ostringstream text;
  text << kFamilies[int(kernel.family)] << " #" << plan.kernel << ": "
       << kOperands[int(kernel.operands)];
  if (tile.mixed()) text << " x " << kElementNames[int(kDecoders[kernel.decoder].element)];
  text << ", " << tile.tokens() << " tokens x " << tile.channels() << " channels"
       << (tile.swapped ? ", swapped" : "") << (tile.promoted ? ", promoted" : "")
       << (tile.consumers > 1 ? ", ping-pong" : "") << (tile.extended ? ", extended" : "");
  if (plan.cluster_tokens * plan.cluster_channels > 1) {
    text << ", multicast " << plan.cluster_tokens << "x" << plan.cluster_channels;
  }
  if (plan.split > 1) text << ", split-K " << plan.split;
  text << ", " << plan.stages << " stages, " << plan.clusters * plan.cluster_size() << " CTAs";
  return text.str();
}

}  // namespace qgemm
