// Reads aligned chunks of a tensor of scale bytes, which may itself start and end anywhere.
#pragma once

#include <cstdint>

#include "plan/mx_tile.h"
#include "plan/portable.h"

namespace qgemm::mx {

// Of the chunk at `from`, the first `bytes` are wanted, and zeros stand for the rest.
struct ScaleBytes {
  const uint8_t *begin, *end;

  // Whether cp.async may take the chunk. compute-sanitizer counts a short copy as a whole chunk,
  // and its length travels in the low bits of its address, so a short one needs the room of two.
  QGEMM_PORTABLE bool can_copy(const uint8_t* from, int bytes) const {
    return from >= begin && (bytes == kChunk || from + 2 * kChunk <= end);
  }

  // For any other. Bytes before the tensor become zeros too.
  QGEMM_PORTABLE void read(const uint8_t* from, int bytes, uint32_t (&words)[kChunk / 4]) const {
    const int first = from < begin ? begin - from : 0;
    for (uint32_t& word : words) word = 0;
    for (int i = 0; i < kChunk; ++i) {
      if (i >= first && i < bytes) words[i / 4] |= uint32_t(from[i]) << i % 4 * 8;
    }
  }
};

}  // namespace qgemm::mx
