#pragma once

#include "plan/plan.h"

namespace qgemm {

// Microseconds.
double estimate(const Plan& plan, const Problem& problem, const Device& device);

}  // namespace qgemm
