// The catalogue's dense kernels are dealt out to shards, which compile in parallel and which the
// driver loads only when one of their kernels first runs.
#pragma once

namespace qgemm::dense {

constexpr int kShards = QGEMM_SHARDS;

// The kernel at `index` of the catalogue, where index % kShards == kShard.
template <int kShard>
const void* kernel_in_shard(int index);

}  // namespace qgemm::dense
