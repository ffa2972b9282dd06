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
        // Once it has planned, it must not look at the device again.
        const Device& card = round == device ? kH100 : kSmallestMigSlice;
        EXPECT(describe(Plans::get(problem, device, card)) == expected, expected);
      }
    }
  }
}

void a_pin_from_any_thread_holds_until_it_is_lifted() {
  const mx::Problem problem{mx::Element::kE2M1, 4, 4096, 4096, false, 1, 4};
  const int free = MxPlans::get(problem, 0, kH100).tile, other = (free + 1) % mx::kTileCount;
  std::thread([&] { MxPlans::pin({other}); }).join();
  EXPECT(MxPlans::get(problem, 0, kH100).tile == other);
  MxPlans::pin({});
  EXPECT(MxPlans::get(problem, 0, kH100).tile == free);
}

void a_full_cache_starts_again() {
  MxPlans::pin({0, 1, 1});  // which makes each choice quick
  const auto plan = [](int rows) {
    return &MxPlans::get({mx::Element::kE4M3, rows, 64, 64, true, 1, rows}, 0, kH100);
  };
  const_cast<mx::Plan*>(plan(1))->stages = -1;  // marks the first plan
  for (size_t rows = 2; rows < MxPlans::kMostPlans; ++rows) plan(rows);
  EXPECT(plan(1)->stages == -1);
  plan(MxPlans::kMostPlans);
  EXPECT(plan(1)->stages > 0);
}

}  // namespace

int main() {
  problems_that_differ_in_one_field_are_each_planned_once();
  a_pin_from_any_thread_holds_until_it_is_lifted();
  a_full_cache_starts_again();
  return testing::finish();
}
