// What must hold of every plan, whatever the cost model's constants.
#include <cmath>
#include <random>
#include <set>
#include <stdexcept>

#include "cards.h"
#include "expect.h"
#include "plan/catalogue.h"
#include "plan/cost.h"
#include "plan/group_tiles.h"
#include "plan/plan.h"

using namespace qgemm;

namespace {

void a_divisor_agrees_with_division() {
  std::mt19937 random(5);
  for (int i = 0; i < 2000; ++i) {
    const int value = std::max<int>(1, random() >> (1 + i % 31)), last = INT32_MAX / value * value;
    for (int number : {0, value - 1, value, last - 1, last, INT32_MAX, int(random() >> 1)}) {
      EXPECT(Divisor(value).divide(number) == number / value);
    }
  }
}

void a_raster_visits_each_cluster_tile_once() {
  for (int tokens = 1; tokens <= 9; ++tokens) {
    for (int band = 1; band <= tokens; ++band) {
      const Raster raster{tokens, 5, band};
      std::set<std::pair<int, int>> seen;
      for (int index = 0; index < raster.cluster_tiles(); ++index) {
        const auto [token, channel] = raster.at(index);
        EXPECT(token >= 0 && token < tokens && channel >= 0 && channel < 5);
        seen.emplace(token, channel);
      }
      EXPECT(int(seen.size()) == tokens * 5);
    }
  }
}

template <int kTokens, int kGranule>
void a_groups_tiles_cover_each_token_once() {
  constexpr int kChannelTiles = 3;
  for (int rows = 1; rows < 5000; rows += rows < 600 ? 1 : 37) {
    std::vector<int> covered(rows * kChannelTiles);
    for (int index = 0; index < divide_up(rows, kTokens) * kChannelTiles; ++index) {
      const auto [first, end, cluster_tile] =
          work_tile_at<kTokens, kGranule>(rows, kChannelTiles, index);
      EXPECT(first % kGranule == 0 && first < end && end - first <= kTokens);
      for (int token = first; token < end; ++token)
        ++covered.at(token * kChannelTiles + cluster_tile);
    }
    EXPECT(covered == std::vector<int>(covered.size(), 1));
  }
}

void every_grouped_problem_has_plans_that_fit(const Device& device) {
  std::mt19937 random(11);
  const auto size = [&](int bits) { return int(std::exp2(bits * (random() / 4294967296.0))); };
  for (int i = 0; i < 300; ++i) {
    Problem problem{size(20), size(16), size(16), i % 3 ? Operands::kE4M3 : Operands::kInt8};
    problem.promoted = i % 3 == 2;
    problem.groups = i % 10 ? size(10) : kMostGroups;
    problem.expected_rows = problem.m / size(3);
    const auto plans = candidates(problem, device);
    EXPECT(!plans.empty());
    for (const Plan& plan : plans) {
      const Tile& tile = kCatalogue[plan.kernel].tile;
      const int bytes = tile.smem_bytes(plan.stages, 1) + table_bytes(problem.groups);
      const double time = estimate(plan, problem, device);
      EXPECT(tile.grouped && tile.promoted == problem.promoted, describe(plan));
      EXPECT(tile.tokens() % tile.granule() == 0 && tile.granule() % 16 == 0, describe(plan));
      EXPECT(bytes <= (plan.occupancy == Occupancy::kAlone ? 232448 : 115712), describe(plan));
      EXPECT(plan.clusters >= 1 && std::isfinite(time) && time > 0, describe(plan));
    }
  }
}

void expect_sound(const Plan& plan, const Problem& problem, const Device& device) {
  const KernelSpec& kernel = kCatalogue[plan.kernel];
  const Tile& tile = kernel.tile;
  const std::string name = describe(plan);
  const int64_t tokens = tile.tokens() * plan.cluster_tokens;
  const int64_t channels = tile.channels() * plan.cluster_channels;
  EXPECT(plan.raster.token_tiles() == (problem.m + tokens - 1) / tokens, name);
  EXPECT(plan.raster.channel_tiles() == (problem.n + channels - 1) / channels, name);
  EXPECT(plan.clusters >= 1 && plan.clusters <= plan.raster.cluster_tiles(), name);
  EXPECT(plan.clusters <= device.clusters[plan.cluster_size() - 1], name);
  EXPECT(plan.split == 1 || plan.clusters == plan.raster.cluster_tiles(), name);
  EXPECT((plan.split - 1) * kernel.step() < problem.k, name);
  EXPECT(tile.sparse == problem.sparse, name);
  EXPECT(plan.stages >= 2 && plan.stages <= tile.most_stages(), name);
  EXPECT(kernel.operands == problem.operands && (tile.promoted || !problem.promoted), name);
  if (kernel.family == Family::kCutlass) {
    EXPECT(problem.aligned_output && problem.plain_epilogue && kernel.output == problem.output,
           name);
  } else {
    EXPECT(tile.smem_bytes(plan.stages, plan.split) <= 232448, name);
  }
  const double time = estimate(plan, problem, device);
  EXPECT(std::isfinite(time) && time > 0, name);
}

void every_problem_has_plans_and_all_are_sound(const Device& device) {
  std::mt19937 random(7);
  const auto size = [&](int bits) { return int(std::exp2(bits * (random() / 4294967296.0))); };
  for (int i = 0; i < 300; ++i) {
    const auto operands = Operands(random() % 5);
    const Problem problem{size(17),
                          size(18),
                          size(17),
                          operands,
                          Float(random() % 3),
                          operands != Operands::kInt8 && random() % 2,
                          random() % 2 == 0,
                          random() % 2 == 0};
    const auto plans = candidates(problem, device);
    EXPECT(!plans.empty());
    for (const Plan& plan : plans) expect_sound(plan, problem, device);
  }
}

void every_sparse_problem_has_plans_and_all_are_sound(const Device& device) {
  constexpr Operands kKinds[] = {Operands::kE4M3, Operands::kInt8, Operands::kFP16,
                                 Operands::kBF16};
  std::mt19937 random(13);
  const auto size = [&](int bits) { return int(std::exp2(bits * (random() / 4294967296.0))); };
  for (int i = 0; i < 300; ++i) {
    Problem problem{size(17), size(18), 4 * size(15), kKinds[i % 4], Float(i % 3)};
    problem.sparse = true;
    const auto plans = candidates(problem, device);
    EXPECT(!plans.empty());
    for (const Plan& plan : plans) {
      expect_sound(plan, problem, device);
      EXPECT(kCatalogue[plan.kernel].tile.channels() / plan.cluster_tokens % 16 == 0,
             describe(plan));
    }
  }
}

void every_mixed_input_problem_has_plans_that_fit(const Device& device) {
  std::mt19937 random(17);
  const auto size = [&](int bits) { return int(std::exp2(bits * (random() / 4294967296.0))); };
  for (int i = 0; i < 50 * kDecoderCount; ++i) {
    Problem problem{size(17), size(18), size(20), random() % 2 ? Operands::kBF16 : Operands::kFP16};
    problem.decoder = i % kDecoderCount;
    if (kDecoders[problem.decoder].fp8_tokens) problem.operands = Operands::kE4M3;
    problem.groups = i % 5 > 1 ? 0 : i % 5 ? size(10) : kMostGroups;
    problem.expected_rows = problem.m;
    const auto plans = candidates(problem, device);
    EXPECT(!plans.empty());
    for (const Plan& plan : plans) {
      const KernelSpec& kernel = kCatalogue[plan.kernel];
      const int bytes =
          kernel.tile.smem_bytes(plan.stages, plan.split) + table_bytes(problem.groups);
      EXPECT(kernel.decoder == problem.decoder && kernel.operands == problem.operands);
      EXPECT(bytes <= (plan.occupancy == Occupancy::kAlone ? 232448 : 115712), describe(plan));
      EXPECT(plan.split == 1 || plan.clusters == plan.raster.cluster_tiles(), describe(plan));
      EXPECT(std::isfinite(estimate(plan, problem, device)), describe(plan));
    }
  }
}

void no_fp8_plan_sums_more_than_1024_products_in_the_tensor_cores() {
  for (int k : {1024, 4096, 65536, 1 << 20}) {
    for (int kind = 0; kind < 3; ++kind) {
      Problem problem{300, 4096, k};
      problem.groups = kind == 1, problem.sparse = kind == 2;
      const auto plans = candidates(problem, kH100);
      EXPECT(!plans.empty());
      for (const Plan& plan : plans) {
        const KernelSpec& kernel = kCatalogue[plan.kernel];
        const auto [interval, stagger] = plan.promotion;
        EXPECT(kernel.has_high_part() && interval * kernel.step() <= 1024 << problem.sparse,
               describe(plan));
        EXPECT(interval > stagger * (kernel.tile.warpgroups - 1), describe(plan));
        EXPECT(k < 1 << 20 || !kernel.packs_high_part(), describe(plan));
      }
    }
  }
}

void every_extended_problem_gets_one_of_our_own_extended_tiles() {
  std::mt19937 random(19);
  const auto size = [&](int bits) { return int(std::exp2(bits * (random() / 4294967296.0))); };
  for (int i = 0; i < 300; ++i) {
    const bool batch = i % 3 == 0;
    Problem problem{size(12), size(16), size(17), Operands(random() % (batch ? 2 : 5)),
                    Float(random() % 6)};
    problem.extended = true;
    problem.promoted = problem.operands != Operands::kInt8 && random() % 2;
    problem.invariant = random() % 2;
    if (batch) {
      problem.groups = i % 2 ? size(8) : kMostGroups, problem.group_rows = problem.m;
      problem.expected_rows = problem.m *= problem.groups;
    }
    const Plan plan = choose(problem, kH100);
    const KernelSpec& kernel = kCatalogue[plan.kernel];
    EXPECT(kernel.tile.extended && kernel.family == (batch ? Family::kGrouped : Family::kDense));
    if (!batch) expect_sound(plan, problem, kH100);
  }
}

void a_plan_for_masked_groups_suits_few_rows_and_many() {
  for (bool promoted : {false, true}) {
    Problem problem{32 * 256, 4096, 7168};
    problem.promoted = promoted, problem.plain_epilogue = false;
    problem.groups = 32, problem.group_rows = 256;
    const Plan blind = choose(problem, kH100);
    for (int rows : {4, 32, 256}) {
      problem.expected_rows = rows * problem.groups;
      const double best = estimate(choose(problem, kH100), problem, kH100);
      EXPECT(estimate(blind, problem, kH100) < 1.15 * best, describe(blind));
    }
  }
}

void the_largest_sizes_do_not_overflow() {
  constexpr int kLargest = INT32_MAX - 65535;
  for (const Problem& problem : {Problem{kLargest, 16, 16}, {16, kLargest, 16}, {1, 1, kLargest}}) {
    expect_sound(choose(problem, kH100), problem, kH100);
  }
}

void every_kernel_can_be_pinned() {
  for (int index = 0; index < kKernelCount; ++index) {
    const KernelSpec& kernel = kCatalogue[index];
    Problem problem{1, 8, 16, kernel.operands, kernel.output, kernel.tile.promoted};
    problem.groups = kernel.tile.grouped;
    problem.sparse = kernel.tile.sparse;
    problem.decoder = kernel.decoder;
    problem.extended = kernel.tile.extended;
    EXPECT(choose(problem, kH100, {index}).kernel == index);
  }
}

void a_pin_that_nothing_matches_is_refused() {
  Pin pin;
  pin.split = 2;
  bool refused = false;
  try {
    choose({16, 4096, 128}, kH100, pin);
  } catch (const std::invalid_argument&) {
    refused = true;
  }
  EXPECT(refused);
}

void a_few_tokens_swap_and_a_narrow_layer_splits_k() {
  const Plan plan = choose({3, 1024, 16384}, kH100);
  EXPECT(kCatalogue[plan.kernel].tile.swapped, describe(plan));
  EXPECT(plan.split > 1, describe(plan));
}

void a_few_tokens_do_not_take_whole_sms_and_leave_a_third_idle() {
  for (int m = 1; m <= 96; ++m) {
    const Plan plan = choose({m, 5120, 13824}, kH100);
    const bool spread = 3 * plan.clusters * plan.cluster_size() > 2 * kH100.sms();
    EXPECT(spread || plan.occupancy == Occupancy::kRoomForNext, describe(plan));
  }
}

void a_third_warpgroup_serves_few_tokens_only_where_it_fills_more_sms() {
  const auto warpgroups = [](int n, int k) {
    Problem problem{12, n, k, Operands::kBF16};
    problem.decoder = decoder_for(Element::kInt4, false, 128);
    return kCatalogue[choose(problem, kH100).kernel].tile.warpgroups;
  };
  EXPECT(warpgroups(5120, 17920) == 3);
  EXPECT(warpgroups(4096, 14336) < 3 && warpgroups(7168, 5120) < 3);
}

void large_gemms_leave_little_of_their_last_wave_empty() {
  for (int m : {1000, 1500, 3000, 5000}) {
    for (int n : {3584, 5120, 11008}) {
      const Plan plan = choose({m, n, 4096}, kH100);
      const Tile& tile = kCatalogue[plan.kernel].tile;
      const double waves = divide_up(plan.raster.cluster_tiles(), plan.clusters);
      const double room = waves * kH100.sms() * tile.tokens() * tile.channels() / plan.split;
      EXPECT(double(m) * n / room > 0.8, describe(plan));
    }
  }
}

void only_full_experts_requantize_in_their_tile() {
  const auto requantizes = [](int rows) {
    Problem problem{rows, 1280, 2560};
    problem.promoted = problem.requantized = true;
    problem.groups = 64, problem.expected_rows = rows;
    return kCatalogue[choose(problem, kH100).kernel].tile.requantizes();
  };
  EXPECT(requantizes(40000));
  EXPECT(!requantizes(200));
}

// An H20 has 4 TB/s, and 296 TFLOPS in FP8.
void no_estimate_outruns_the_card() {
  for (int m : {1, 40, 200, 4096}) {
    const Problem problem{m, 14336, 4096};
    const double bytes = double(problem.n) * problem.k;
    const double least = std::max(bytes / 4e6, 2 * m * bytes / 296e6);
    const double time = estimate(choose(problem, kH20), problem, kH20);
    EXPECT(time > least, std::to_string(m));
  }
}

void faster_memory_shortens_only_the_estimates_that_it_bounds() {
  const Device faster{kH100.clusters, 1.4};
  const auto gain = [&](const Problem& problem) {
    const Plan plan = choose(problem, kH100);
    return estimate(plan, problem, kH100) / estimate(plan, problem, faster);
  };
  EXPECT(gain({1, 28672, 8192}) > 1.2);
  EXPECT(gain({8192, 28672, 8192}) < 1.01);
}

}  // namespace

int main() {
  a_divisor_agrees_with_division();
  a_raster_visits_each_cluster_tile_once();
  a_groups_tiles_cover_each_token_once<16, 16>();
  a_groups_tiles_cover_each_token_once<96, 16>();
  a_groups_tiles_cover_each_token_once<192, 32>();
  a_groups_tiles_cover_each_token_once<256, 32>();
  every_grouped_problem_has_plans_that_fit(kH100);
  every_grouped_problem_has_plans_that_fit(kSmallestMigSlice);
  every_problem_has_plans_and_all_are_sound(kH100);
  every_problem_has_plans_and_all_are_sound(kSmallestMigSlice);
  every_sparse_problem_has_plans_and_all_are_sound(kH100);
  every_sparse_problem_has_plans_and_all_are_sound(kSmallestMigSlice);
  every_mixed_input_problem_has_plans_that_fit(kH100);
  every_mixed_input_problem_has_plans_that_fit(kSmallestMigSlice);
  no_fp8_plan_sums_more_than_1024_products_in_the_tensor_cores();
  every_extended_problem_gets_one_of_our_own_extended_tiles();
  a_plan_for_masked_groups_suits_few_rows_and_many();
  the_largest_sizes_do_not_overflow();
  every_kernel_can_be_pinned();
  a_pin_that_nothing_matches_is_refused();
  a_few_tokens_swap_and_a_narrow_layer_splits_k();
  a_few_tokens_do_not_take_whole_sms_and_leave_a_third_idle();
  a_third_warpgroup_serves_few_tokens_only_where_it_fills_more_sms();
  large_gemms_leave_little_of_their_last_wave_empty();
  only_full_experts_requantize_in_their_tile();
  no_estimate_outruns_the_card();
  faster_memory_shortens_only_the_estimates_that_it_bounds();
  return testing::finish();
}
