// The cache gives what the planner would, and asks it once.
#include "plan/cache.h"

#include <thread>

#include "cards.h"
#include "expect.h"

using namespace qgemm;

namespace {

void problems_that_differ_in_one_field_are_each_planned_once() {
  std::vector<Problem> problems(11, {300, 4096, 4096});
  problems[1].m = 7, problems[2].n = 512, problems[3].k = 256;
  problems[4].operands = Operands::kInt8, problems[5].output = Float::kFP32;
  problems[6].promoted = true, problems[7].aligned_output = false;
  problems[8].plain_epilogue = false, problems[9].sparse = true;
  problems[10].decoder = decoder_for(Element::kInt4, true, 128);
  for (int round = 0; round < 2; ++round) {
    for (const Problem& problem : problems) {
      for (int device : {0, 1}) {
        const std::string expected = describe(choose(problem, device ? kSmallestMigSlice : kH100));
        // Once it has planned, it must not look at the device again.
        const Device& card = round == device ? kH100 : kSmallestMigSlice;
        EXPECT(describe(PlanCache::get(problem, device, card)) == expected, expected);
      }
    }
  }
}

void a_pin_from_any_thread_holds_until_it_is_lifted() {
  const Problem problem{4, 4096, 4096};
  const int free = PlanCache::get(problem, 0, kH100).kernel, other = !free;
  std::thread([&] { PlanCache::pin({other}); }).join();
  EXPECT(PlanCache::get(problem, 0, kH100).kernel == other);
  PlanCache::pin({});
  EXPECT(PlanCache::get(problem, 0, kH100).kernel == free);
}

void a_full_cache_starts_again() {
  PlanCache::pin({0, 1, 1, 1, 0});  // which makes each choice quick
  const auto plan = [](int rows) { return &PlanCache::get({rows, 64, 64}, 0, kH100); };
  const_cast<Plan*>(plan(1))->stages = -1;  // marks the first plan
  for (size_t rows = 2; rows < PlanCache::kMostPlans; ++rows) plan(rows);
  EXPECT(plan(1)->stages == -1);
  plan(PlanCache::kMostPlans);
  EXPECT(plan(1)->stages > 0);
}

}  // namespace

int main() {
  problems_that_differ_in_one_field_are_each_planned_once();
  a_pin_from_any_thread_holds_until_it_is_lifted();
  a_full_cache_starts_again();
  return testing::finish();
}
