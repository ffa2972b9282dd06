// CUTLASS's ptr-array grouped GEMM: its cooperative kernel over a GroupProblemShape. Compiled once
// for each QGEMM_OPERANDS and QGEMM_TOKENS.
#if QGEMM_TOKENS % 64 != 0 && QGEMM_TOKENS > 32
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include <cutlass/cutlass.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass/ptr_array/kernel.h"
#include "cutlass/ptr_array/tree.cuh"
#include "sm90/dependent.cuh"
#include "sm90/launch.h"

namespace qgemm::ptr_array {

// FP8 promotes every 1024 terms, as the other kernels do. CUTLASS counts wgmmas, of 32 each.
constexpr int kPromotionInterval = 1024 / 32;

// Where the tree writes a group's result, TMA is told of one row of 16 bytes, and clips the rest.
template <class Collective>
struct WithSink : Collective {
  using Collective::Collective;

  template <bool kLoad, class Shape>
  __device__ __forceinline__ void tensormaps_perform_update(
      typename Collective::TensorMapStorage& storage, const typename Collective::Params& params,
      const cute::TmaDescriptor* map, Shape shape, int group, int warpgroup) {
    if (cute::get<kTokenAxis>(params.dD[group]) == 0) {
      cute::get<kChannelAxis>(shape) = 8, cute::get<kTokenAxis>(shape) = 1;
    }
    Collective::template tensormaps_perform_update<kLoad>(storage, params, map, shape, group,
                                                          warpgroup);
  }
};

// The tensor cores idle during a cooperative epilogue, so the loading warp asks for its inputs.
template <class Collective>
struct WithPrefetch : Collective {
  struct Params : Collective::Params {
    const Group* groups;
  };

  template <class Shape>
  static Params to_underlying_arguments(Shape shape, const typename Collective::Arguments& given,
                                        void* workspace) {
    return {Collective::to_underlying_arguments(shape, given, workspace), nullptr};
  }

  template <class Tensors, class Shape>
  __device__ Tensors tensors_perform_update(const Tensors& tensors, const Params&, Shape,
                                            int next_group) {
    group = next_group;
    return tensors;
  }

  template <class Pipeline, class State, class Tensors, class Maps, class Coord, class... Rest>
  __device__ __forceinline__ void load(const Params& params, Pipeline pipeline, State state,
                                       const Tensors& tensors, const Maps& maps, const Coord& tile,
                                       Rest&&... rest) {
    Collective::load(params, pipeline, state, tensors, maps, tile, rest...);
    __syncwarp();
    prefetch<TokenScale>(params.groups[group], tile);
    prefetch<ChannelScale>(params.groups[group], tile);
    prefetch<Bias>(params.groups[group], tile);
  }

  template <class Input, class Coord>
  static __device__ __forceinline__ void prefetch(const Group& group, const Coord& tile) {
    constexpr int kLength = cute::size<Input::kAxis>(typename Collective::TileShape{});
    const int index = cute::get<Input::kAxis>(tile) * kLength + threadIdx.x % 32 * kLength / 32;
    if (const void* at = address_of<Input>(group, index)) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
    }
  }

  int group;
};

template <Operands kOperands, int kTokens>
struct Config {
  static constexpr bool kInteger = kOperands == Operands::kInt8;
  static constexpr int kCluster = cluster_of(kTokens);
  using Code = std::conditional_t<kInteger, int8_t, cutlass::float_e4m3_t>;
  using Accumulator = std::conditional_t<kInteger, int32_t, float>;
  using Tile = cute::Shape<cute::Int<kTileChannels>, cute::Int<kTokens>, cute::_128>;
  using Cluster = cute::Shape<cute::Int<kCluster>, cute::_1, cute::_1>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, Accumulator, float, void, ColumnMajor*, 8,
      uint16_t, ColumnMajor*, 8, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      Tree<Tile>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code, RowMajor*, 16, Code, ColumnMajor*,
      16, Accumulator, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;

  // Narrow tiles are bound by DRAM, and their many stages hide the epilogue.
  static constexpr bool kPrefetches = kTokens > 64;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
      std::conditional_t<kPrefetches, WithPrefetch<Mainloop>, Mainloop>, WithSink<Epilogue>>;

  struct Params {
    typename Kernel::Params kernel;
    const int* has_work;
  };
};

template <class C>
__global__ void __launch_bounds__(C::Kernel::MaxThreadsPerBlock, 1)
    ptr_array_gemm(const __grid_constant__ typename C::Params params) {
  extern __shared__ __align__(1024) char smem[];
  wait_for_predecessor();
  if (params.has_work && !*params.has_work) return;
  typename C::Kernel{}(params.kernel, smem);
}

namespace {

// The table's entries are laid out as CuTe's shapes and strides, whose static parts take no room.
template <class To, class From>
void point_at(To*& to, From* entries) {
  static_assert(sizeof(To) == sizeof(From));
  to = reinterpret_cast<To*>(entries);
}

}  // namespace

template <Operands kOperands, int kTokens>
void launch_tile(const Table& table, Grid grid, cudaStream_t stream) {
  using C = Config<kOperands, kTokens>;
  using Kernel = typename C::Kernel;
  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  static SmemLimit limit;
  const void* kernel = reinterpret_cast<const void*>(ptr_array_gemm<C>);
  limit.raise(kernel);

  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape.num_groups = table.count;
  point_at(arguments.problem_shape.problem_shapes, table.shapes);
  point_at(arguments.mainloop.ptr_A, table.weights);
  point_at(arguments.mainloop.ptr_B, table.tokens);
  point_at(arguments.epilogue.ptr_D, table.outs);
  point_at(arguments.mainloop.dA, table.weight_pitches);
  point_at(arguments.mainloop.dB, table.token_pitches);
  point_at(arguments.epilogue.dD, table.out_pitches);
  if constexpr (!C::kInteger) arguments.mainloop.mma_promotion_interval = kPromotionInterval;
  arguments.epilogue.thread = tree_arguments<typename C::Tile>(table.groups);
  arguments.hw_info.sm_count = grid.clusters * C::kCluster;
  arguments.hw_info.max_active_clusters = grid.clusters;
  using Order = decltype(arguments.scheduler.raster_order);
  arguments.scheduler.raster_order = grid.tokens_first ? Order::AlongN : Order::AlongM;

  typename C::Params params{Kernel::to_underlying_arguments(arguments, table.tensor_maps),
                            table.has_work};
  if constexpr (C::kPrefetches) params.kernel.mainloop.groups = table.groups;
  const Launch shape{Kernel::get_grid_shape(params.kernel), Kernel::get_block_shape(), stream,
                     dim3(C::kCluster), Kernel::SharedStorageSize};
  launch_dependent(kernel, shape, &params);
}

template void launch_tile<Operands::QGEMM_OPERANDS, QGEMM_TOKENS>(const Table&, Grid, cudaStream_t);

}  // namespace qgemm::ptr_array
