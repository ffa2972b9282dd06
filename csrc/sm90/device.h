// What the planner and the ops need to know of a card.
#pragma once

#include <string>

#include "plan/plan.h"

namespace qgemm {

constexpr int kMostDevices = 64;

// Why the installed driver cannot run this build, or "" if it can.
std::string driver_obstacle();

// Whether device `index` can run the kernels.
bool is_hopper(int index);

// Measured once. Device `index` must be current.
const Device& traits_of(int index);

}  // namespace qgemm
