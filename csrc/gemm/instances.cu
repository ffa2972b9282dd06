// Compiled once for each value of QGEMM_SHARD.
#include "gemm/dense.cuh"
#include "gemm/grouped.cuh"
#include "gemm/instances.h"
#include "plan/catalogue.h"

namespace qgemm {
namespace {

template <int kIndex>
const void* find(int index) {
  if constexpr (kIndex >= kKernelCount) {
    return nullptr;
  } else {
    if constexpr (kCatalogue[kIndex].family == Family::kDense) {
      if (index == kIndex) return reinterpret_cast<const void*>(dense::dense_gemm<kIndex>);
    } else if constexpr (kCatalogue[kIndex].family == Family::kGrouped) {
      if (index == kIndex) return reinterpret_cast<const void*>(grouped::grouped_gemm<kIndex>);
    } else if constexpr (kCatalogue[kIndex].family == Family::kSparse) {
      if (index == kIndex) return reinterpret_cast<const void*>(dense::sparse_gemm<kIndex>);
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
