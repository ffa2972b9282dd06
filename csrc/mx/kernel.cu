// The product with MX weights of one element type, QGEMM_ELEMENT. A block has one tile, or one
// slice of its K. Weights are wgmma's 64 rows, which it takes from registers.
//
//   role        warps  waits for  signals
//   consumers   4 G    full[s]    empty[s]   copy their scales, decode, multiply, then the epilogue
//   weights     1      empty[s]   full[s]    TMA loads of stage s
//   tokens      1      empty[s]   full[s]    the same; or landed[s], if they were not staged
//   reordering  2      landed[s]  full[s]    put those in the weights' order of K
#include "mx/epilogue.cuh"
#include "mx/loaders.cuh"
#include "mx/mainloop.cuh"
#include "sm90/dependent.cuh"

namespace qgemm::mx {
namespace {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    mx_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSmemAlignment) uint8_t shared[];
  const Product& product = params.product;
  const Memory<C> memory{shared, params.stages};
  const int loader = __shfl_sync(~0u, threadIdx.x / 32, 0) - C::kWarps;
  if (loader == 0 && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&params.weights);
    cute::prefetch_tma_descriptor(&params.tokens);
  }
  if (threadIdx.x < params.stages) {
    Header& header = memory.header();
    header.full[threadIdx.x].init(1 + (product.staged ? 1 : kReorderingWarps));
    header.empty[threadIdx.x].init(C::kWarps);
    header.landed[threadIdx.x].init(1);
    if (threadIdx.x == 0) header.parts.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  Work<C> work(params);
  __syncthreads();
  if (params.split > 1) cute::cluster_arrive_relaxed();

  const auto has_work = [&] {
    wait_for_predecessor();
    if (product.ends) work.find_group(product);
    return work.tokens > 0;
  };

  if (loader >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoaderRegisters));
    if (!has_work()) return;
    if (loader == 0) return load_weights(params, memory, work);
    if (loader == 1) return load_tokens(params, memory, work);
    if (!product.staged) reorder_tokens(params, memory, work, loader - 2);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::kRegisters));
  // A shuffle keeps ptxas from putting the division off until the epilogue waits for it.
  const int owner = __shfl_sync(~0u, threadIdx.x / 32 % params.split, 0);
  if (params.split > 1) cute::cluster_wait();
  if (!has_work()) return;
  if (params.split > 1 && threadIdx.x == 0) expect_parts(params, memory, work);
  const int2 rows = rows_of_thread<C>(product.gated);
  const float2 biases = read_biases(product, work.group, work.channel + rows.x);
  float sums[C::kTokens / 2] = {};
  multiply_steps(params, memory, work, rows, sums);
  finish(params, memory, work, owner, work.channel + rows.x, biases, sums);
}

constexpr Element kElement = Element::QGEMM_ELEMENT;

template <size_t... kEach>
const void* pick(int tile, std::index_sequence<kEach...>) {
  const void* const kernels[] = {
      reinterpret_cast<const void*>(mx_gemm<Config<kElement, kEach>>)...};
  return kernels[tile];
}

}  // namespace

template <>
const void* kernel_for<kElement>(int tile) {
  return pick(tile, std::make_index_sequence<kTileCount>{});
}

}  // namespace qgemm::mx
