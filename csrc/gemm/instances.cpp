#include "gemm/instances.h"

#include <array>
#include <utility>

#include "plan/catalogue.h"
#include "sm90/launch.h"

namespace qgemm {
namespace {

template <int... kShard>
const void* kernel_at(int index, std::integer_sequence<int, kShard...>) {
  constexpr const void* (*kFinders[])(int) = {kernel_in_shard<kShard>...};
  return kFinders[index % QGEMM_SHARDS](index);
}

}  // namespace

const void* ready_kernel(int index) {
  static std::array<SmemLimit, kKernelCount> limits;
  const void* kernel = kernel_at(index, std::make_integer_sequence<int, QGEMM_SHARDS>{});
  limits[index].raise(kernel);
  return kernel;
}

}  // namespace qgemm
