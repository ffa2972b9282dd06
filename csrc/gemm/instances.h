// The catalogue's own kernels are divided among shards, which compile in parallel and which the
// driver loads only when one of their kernels first runs.
#pragma once

namespace qgemm {

// The kernel at `index` of the catalogue, not a CUTLASS one, allowed its shared memory.
const void* ready_kernel(int index);

// The same kernel, where index % QGEMM_SHARDS == kShard.
template <int kShard>
const void* kernel_in_shard(int index);

}  // namespace qgemm
