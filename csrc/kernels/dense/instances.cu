// Compiled once for each value of QGEMM_SHARD.
#include "kernels/dense/instances.h"
#include "kernels/dense/kernel.cuh"
#include "plan/catalogue.h"

namespace qgemm::dense {
namespace {

template <int kIndex>
const void* find(int index) {
  if constexpr (kIndex >= kKernelCount) {
    return nullptr;
  } else {
    constexpr Kernel kKernel = kCatalogue[kIndex];
    if constexpr (kKernel.family == Family::kDense) {
      constexpr Tile kTile = kKernel.tile;
      using C = Config<kKernel.operands, kTile.swapped, kTile.groups, kTile.slabs, kTile.width,
                       kTile.promoted, kTile.teams>;
      if (index == kIndex) return reinterpret_cast<const void*>(dense_gemm<C>);
    }
    return find<kIndex + kShards>(index);
  }
}

}  // namespace

template <>
const void* kernel_in_shard<QGEMM_SHARD>(int index) {
  return find<QGEMM_SHARD>(index);
}

}  // namespace qgemm::dense
