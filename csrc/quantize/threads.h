// How many threads a pass over rows takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/portable.h"

namespace qgemm::quantize {

constexpr int kHeld = 4;  // packets that a thread has in flight
constexpr int kMostThreads = 1024, kStreamThreads = 256;

// Enough CTAs to fill a Hopper card. Below this a thread takes one packet, for a short latency;
// above it several, for bandwidth.
constexpr int64_t kFillingCtas = 1024;

// For `packets` packets in each of `tiles` CTAs, at most `held` a thread if that is possible.
inline int cta_threads(int64_t tiles, int64_t packets, int held) {
  const int64_t each =
      std::clamp<int64_t>(tiles * packets / (kFillingCtas * kStreamThreads / 4), 1, held);
  return std::min<int64_t>(round_up<int64_t>(divide_up(packets, each), 32), kMostThreads);
}

}  // namespace qgemm::quantize
