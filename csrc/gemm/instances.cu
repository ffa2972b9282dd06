// Builds each of the catalogue's kernels from its parts. Compiled once for each QGEMM_SHARD.
#include "epilogue/extended.cuh"
#include "gemm/instances.h"
#include "gemm/kernel.cuh"
#include "gemm/mainloop/block_scaled.cuh"
#include "gemm/mainloop/dense_loader.cuh"
#include "gemm/mainloop/fast_accum.cuh"
#include "gemm/mainloop/grouped_loader.cuh"
#include "gemm/mainloop/mixed_input.cuh"
#include "gemm/mainloop/sparse.cuh"
#include "gemm/scheduler/dense.cuh"
#include "gemm/scheduler/grouped.cuh"

namespace qgemm {
namespace {

template <class Shape>
auto mainloop_for() {
  using Loader = std::conditional_t<Shape::kGrouped, GroupedLoader, DenseLoader>;
  if constexpr (Shape::kSparse) {
    return Sparse<Shape>{};
  } else if constexpr (Shape::kMixed) {
    return MixedInput<Shape, Loader>{};
  } else if constexpr (Shape::kPromoted) {
    return BlockScaled<Shape, Loader>{};
  } else {
    return FastAccum<Shape, Loader>{};
  }
}

template <int kIndex>
const void* find(int index) {
  if constexpr (kIndex >= kKernelCount) {
    return nullptr;
  } else {
    if constexpr (kCatalogue[kIndex].family != Family::kCutlass) {
      using Shape = TileShape<kIndex>;
      using Scheduler = std::conditional_t<Shape::kGrouped, GroupedScheduler, DenseScheduler>;
      using Epilogue = std::conditional_t<Shape::kExtended, ExtendedEpilogue, ScaledEpilogue>;
      using K = Kernel<decltype(mainloop_for<Shape>()), Scheduler, Epilogue>;
      if (index == kIndex) return reinterpret_cast<const void*>(gemm_kernel<K>);
    }
    return find<kIndex + QGEMM_SHARDS>(index);
  }
}

}  // namespace

template <>
const void* kernel_in_shard<QGEMM_SHARD>(int index) {
  return find<QGEMM_SHARD>(index);
}

}  // namespace qgemm
