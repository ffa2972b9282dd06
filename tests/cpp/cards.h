// Cards for the planners' tests, which need none.
#pragma once

#include "plan/plan.h"

constexpr qgemm::Device kH100{{132, 66, 39, 30, 22, 17, 15, 15}};
constexpr qgemm::Device kH20{{78, 39, 24, 18, 12, 12, 8, 8}, 1.2, 0.25};
constexpr qgemm::Device kSmallestMigSlice{{16, 8, 5, 4, 3, 2, 2, 2}};
