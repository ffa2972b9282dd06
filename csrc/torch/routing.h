// The router's tensors, as the MoE layers and the grouped GEMM read them.
#pragma once

#include "moe/passes.h"
#include "torch/abi/view.h"

namespace qgemm::ops {

// A vector, or a contiguous matrix.
inline Indices indices_of(const View& view) {
  if (view.absent()) return {};
  return {view.data, view.rank == 1 ? view.stride(0) : 1, !view.is_int32()};
}

inline moe::Routing routing_of(const View& ids, const View& map, const View& weights, int experts) {
  return {int(ids.size(0)),
          int(ids.size(1)),
          experts,
          indices_of(ids),
          indices_of(map),
          int(map.count),
          static_cast<const float*>(weights.data)};
}

}  // namespace qgemm::ops
