// The planners behind their caches, with the controls that `explain`, tests and sweeps use.
#pragma once

#include "plan/mx.h"
#include "plan/plan.h"

namespace qgemm::ops {

// `device` must be current. The plan stays valid until this thread's next call.
const Plan& plan_for(const Problem& problem, int device);
const mx::Plan& mx_plan_for(const mx::Problem& problem, int device);

}  // namespace qgemm::ops
