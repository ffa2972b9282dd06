#include "torch/plans.h"

#include <torch/csrc/stable/library.h>

#include "plan/cache.h"
#include "sm90/device.h"

namespace qgemm::ops {
namespace {

using Plans = PlanCache<Problem, Plan, Pin>;
using MxPlans = PlanCache<mx::Problem, mx::Plan, mx::Pin>;

void pin(std::vector<int64_t> fields) {
  fields.resize(5, Pin::kAny);
  Plans::pin({int(fields[0]), int(fields[1]), int(fields[2]), int(fields[3]), int(fields[4])});
}

void pin_mx(std::vector<int64_t> fields) {
  fields.resize(3, Pin::kAny);
  MxPlans::pin({int(fields[0]), int(fields[1]), int(fields[2])});
}

}  // namespace

const Plan& plan_for(const Problem& problem, int device) {
  return Plans::get(problem, device, traits_of);
}

const mx::Plan& mx_plan_for(const mx::Problem& problem, int device) {
  return MxPlans::get(problem, device, traits_of);
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def("pin(int[] fields) -> ()");
  library.def("pin_mx(int[] fields) -> ()");
  library.def("last_plan(bool before=False) -> str");
  library.def("last_mx_plan(bool before=False) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("pin", TORCH_BOX(&pin));
  library.impl("pin_mx", TORCH_BOX(&pin_mx));
  library.impl("last_plan", TORCH_BOX(&Plans::last));
  library.impl("last_mx_plan", TORCH_BOX(&MxPlans::last));
}

}  // namespace qgemm::ops
