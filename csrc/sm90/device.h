// What the planner and the ops need to know of a card.
#pragma once

#include <string>

#include "plan/plan.h"

namespace qgemm {

// Why the installed driver cannot run this build, or "" if it can.
std::string driver_obstacle();

// Whether device `index` can run the kernels.
bool is_hopper(int index);

// Where this thread launches. `index` is small, and tells it from every other.
struct Context {
  int index;
  Device device;
};

const Context& current_context();

}  // namespace qgemm
