// What the planner and the ops need to know of a card.
#pragma once

#include <string>

#include "plan/plan.h"

namespace qgemm {

// Why the installed driver cannot run this build, or "" if it can.
std::string driver_obstacle();

// Whether device `index` can run the kernels.
bool is_hopper(int index);

// Makes `device`'s primary context current if this thread has none, and else leaves it its own.
void ensure_context(int device);

// Where this thread launches: a green context has only some of its card's SMs.
struct Context {
  int index;  // in the order in which they were first used
  Device device;
};

const Context& current_context();

}  // namespace qgemm
