// The cache gives what the planner would, and asks it once.
#include "plan/cache.h"

#include <thread>

#include "cards.h"
#include "expect.h"
#include "plan/mx.h"

using namespace qgemm;

namespace {

using Plans = PlanCache<Problem, Plan, Pin>;
using MxPlans = PlanCache<mx::Problem, mx::Plan, mx::Pin>;

int asked = 0;

const Device& card(int index) {
  ++asked;
  return index ? kSmallestMigSlice : kH100;
}

void problems_that_differ_in_one_field_are_each_planned_once() {
  std::vector<Problem> problems(10, {300, 4096, 4096});
  problems[1].m = 7, problems[2].n = 512, problems[3].k = 256;
  problems[4].operands = Operands::kInt8, problems[5].output = Float::kFP32;
  problems[6].promoted = true, problems[7].aligned_output = false;
  problems[8].plain_epilogue = false, problems[9].sparse = true;
  for (int round = 0; round < 2; ++round) {
    for (const Problem& problem : problems) {
      for (int device : {0, 1}) {
        const std::string expected = describe(choose(problem, device ? kSmallestMigSlice : kH100));
        EXPECT(describe(Plans::get(problem, device, card)) == expected, expected);
      }
    }
    EXPECT(asked == 20);
  }
}

void a_thread_sees_only_its_own_last_two_plans() {
  const std::string first = describe(Plans::get({1, 1024, 8192}, 0, card));
  const std::string second = describe(Plans::get({4096, 4096, 128}, 0, card));
  std::thread([] {
    EXPECT(Plans::last(false).empty());
    Plans::get({64, 64, 64}, 0, card);
  }).join();
  EXPECT(first != second && Plans::last(true) == first && Plans::last(false) == second);
}

void a_pin_from_any_thread_holds_until_it_is_lifted() {
  const mx::Problem problem{mx::Element::kE2M1, 4, 4096, 4096, false, 1, 4};
  const int free = MxPlans::get(problem, 0, card).tile, other = (free + 1) % mx::kTileCount;
  std::thread([&] { MxPlans::pin({other}); }).join();
  EXPECT(MxPlans::get(problem, 0, card).tile == other);
  MxPlans::pin({});
  EXPECT(MxPlans::get(problem, 0, card).tile == free);
}

void a_full_cache_starts_again() {
  MxPlans::pin({0, 1, 1});  // which makes each choice quick
  const auto plan = [](int rows) {
    MxPlans::get({mx::Element::kE4M3, rows, 64, 64, true, 1, rows}, 0, card);
  };
  for (size_t rows = 1; rows <= MxPlans::kMostPlans; ++rows) plan(rows);
  asked = 0;
  plan(1), plan(1);
  EXPECT(asked == 1);
}

}  // namespace

int main() {
  problems_that_differ_in_one_field_are_each_planned_once();
  a_thread_sees_only_its_own_last_two_plans();
  a_pin_from_any_thread_holds_until_it_is_lifted();
  a_full_cache_starts_again();
  return testing::finish();
}
