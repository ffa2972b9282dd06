// The largest tensors that the kernels take. Every entry point checks them.
#pragma once

#include <cstdint>

namespace qgemm {

// Leaves room to count one cluster's tiles past the edge in an int.
constexpr int64_t kLargestSize = (int64_t(1) << 31) - (1 << 16);
constexpr int64_t kMostElements = int64_t(1) << 38;  // an expanded view may have more

}  // namespace qgemm
