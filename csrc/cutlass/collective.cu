// CUTLASS's collectives with an EVT epilogue. For INT8 two warpgroups take turns, so that one's
// epilogue hides behind the other's mainloop. For FP8 they share a tile, which leaves them the
// registers to promote. Compiled once for each QGEMM_OPERANDS and QGEMM_OUTPUT, since each takes
// half a minute and 2 GB.
#define CUTLASS_ENABLE_GDC_FOR_SM90
#include <cutlass/cutlass.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass/collective.h"
#include "cutlass/trees.cuh"
#include "epilogue/arithmetic.h"
#include "sm90/launch.h"

namespace qgemm::collective {

template <Operands kOperands, Float kOutput>
struct Config {
  static constexpr bool kInteger = kOperands == Operands::kInt8;
  using Code = std::conditional_t<kInteger, int8_t, cutlass::float_e4m3_t>;
  using Accumulator = std::conditional_t<kInteger, int32_t, float>;
  using Out =
      std::tuple_element_t<int(kOutput), std::tuple<cutlass::bfloat16_t, cutlass::half_t, float>>;
  using TileShape = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using RowMajor = cutlass::layout::RowMajor;
  using Tree = std::conditional_t<kInteger, typename Trees<TileShape, Out>::ZeroPointed,
                                  typename Trees<TileShape, Out>::Scaled>;
  using Schedule = std::conditional_t<kInteger, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                                      cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  using EpilogueSchedule = std::conditional_t<kInteger, cutlass::epilogue::TmaWarpSpecialized,
                                              cutlass::epilogue::TmaWarpSpecializedCooperative>;
  static constexpr int kOutAlignment = 16 / sizeof(Out);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, Accumulator, float, void, RowMajor,
      kOutAlignment, Out, RowMajor, kOutAlignment, EpilogueSchedule, Tree>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code, RowMajor, 16, Code,
      cutlass::layout::ColumnMajor, 16, Accumulator, TileShape, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                      Epilogue, cutlass::gemm::PersistentScheduler>;
};

template <class C>
__global__ void __launch_bounds__(C::Kernel::MaxThreadsPerBlock, 1)
    cutlass_gemm(const __grid_constant__ typename C::Kernel::Params params) {
  extern __shared__ __align__(1024) char smem[];
  typename C::Kernel{}(params, smem);
}

namespace {

// A node's arguments are its inputs' in order, and then its own.
template <class C>
typename C::Tree::Arguments tree_arguments(const EpilogueParams& inputs) {
  using T = Trees<typename C::TileShape, typename C::Out>;
  const auto per_token = [](auto vector, auto absent) {
    using Node = typename T::template PerToken<decltype(absent)>;
    return typename Node::Arguments{vector.data, absent, {vector.stride != 0, {}, {}}};
  };
  const auto per_channel = [](auto vector, auto absent) {
    using Node = typename T::template PerChannel<decltype(absent)>;
    return typename Node::Arguments{vector.data, absent, {{}, vector.stride != 0, {}}};
  };
  const auto token_scale = per_token(inputs.token_scale, kNoScale);
  const auto channel_scale = per_channel(inputs.channel_scale, kNoScale);
  const typename T::Bias::Arguments bias{static_cast<const typename C::Out*>(inputs.bias.data),
                                         typename C::Out(kNoBias),
                                         {{}, inputs.bias.stride != 0, {}}};
  if constexpr (C::kInteger) {
    const auto zero_point = per_token(inputs.zero_point, kNoZeroPoint);
    const auto column_sum = per_channel(inputs.column_sum, kNoColumnSum);
    return {token_scale, {channel_scale, {{}, {zero_point, column_sum, {}}, {}}, {}}, bias, {}};
  } else {
    return {token_scale, {channel_scale, {}, {}}, bias, {}};
  }
}

}  // namespace

template <Operands kOperands, Float kOutput>
void launch(const Gemm& gemm, const Plan& plan, cudaStream_t stream) {
  using C = Config<kOperands, kOutput>;
  using Kernel = typename C::Kernel;
  static SmemLimit limit;
  const void* kernel = reinterpret_cast<const void*>(cutlass_gemm<C>);
  limit.raise(kernel);

  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {gemm.m, gemm.n, gemm.k, 1};
  arguments.mainloop.ptr_A = static_cast<const typename C::Code*>(gemm.a.data);
  arguments.mainloop.ptr_B = static_cast<const typename C::Code*>(gemm.b.data);
  arguments.epilogue.ptr_D = static_cast<typename C::Out*>(gemm.out.data);
  cute::get<0>(arguments.mainloop.dA) = gemm.a.pitch;
  cute::get<0>(arguments.mainloop.dB) = gemm.b.pitch;
  cute::get<0>(arguments.epilogue.dD) = gemm.out.pitch;
  if constexpr (!C::kInteger) {  // it counts wgmmas
    arguments.mainloop.mma_promotion_interval = plan.promotion.interval * (kStep / 32);
  }
  arguments.epilogue.thread = tree_arguments<C>(gemm.epilogue);
  arguments.hw_info.sm_count = plan.clusters * plan.cluster_size();
  arguments.hw_info.max_active_clusters = plan.clusters;
  // The nearest that CUTLASS has to the planner's bands of tokens.
  using Order = decltype(arguments.scheduler.raster_order);
  const bool one_band = plan.raster.band() == plan.raster.token_tiles();
  arguments.scheduler.raster_order = one_band ? Order::AlongM : Order::AlongN;
  arguments.scheduler.max_swizzle_size = one_band ? 1 : plan.raster.band();

  const typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
  const Launch shape{Kernel::get_grid_shape(params), Kernel::get_block_shape(), stream,
                     dim3(cute::size(typename C::Cluster{})), Kernel::SharedStorageSize};
  launch_dependent(kernel, shape, &params);
}

template void launch<Operands::QGEMM_OPERANDS, Float::QGEMM_OUTPUT>(const Gemm&, const Plan&,
                                                                    cudaStream_t);

}  // namespace qgemm::collective
