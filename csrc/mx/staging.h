// Copies of tokens as the MX product reads them: bfloat16, in the weights' order of K (codes.cuh),
// and padded with zeros to whole steps. A float16 token becomes two rows, whose sum it is.
#pragma once

#include "mx/product.h"

namespace qgemm::mx {

// A matrix of 16-bit values, or of MX codes if it has scales.
struct Source {
  int m, k;
  Rows<const uint8_t> bytes, scales;  // rows of the first start on 16 bytes
  Element element;
  bool halved;  // the values are float16
};

struct Staging {
  Source x;
  Element element;  // of the weights
  void* staged;
};

QGEMM_PORTABLE constexpr int staged_pitch(Element element, int k) {
  return round_up(k, step_values(element));
}

void stage(const Staging& job, cudaStream_t stream);

// MX codes as bfloat16 in their own order. Rows of `out` start on 16 bytes, and end in zeros there.
void decode(const Source& codes, Rows<void> out, cudaStream_t stream);

// Writes the routing's `ends` and `rows`, and stages each token into the rows of all its choices.
void scatter(const moe::Routing& routing, const Staging& job, cudaStream_t stream);

}  // namespace qgemm::mx
