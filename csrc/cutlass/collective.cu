// CUTLASS's collectives with an EVT epilogue. For INT8 two warpgroups take turns, so that one's
// epilogue hides behind the other's mainloop. Otherwise they share a tile, which leaves them the
// registers to promote FP8, or for an extended tree. Compiled once for each QGEMM_OPERANDS,
// QGEMM_OUTPUT and QGEMM_EXTENDED, since each takes half a minute and 2 GB.
#define CUTLASS_ENABLE_GDC_FOR_SM90
#include <cutlass/cutlass.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass/collective.h"
#include "cutlass/trees.cuh"
#include "epilogue/arithmetic.h"
#include "sm90/launch.h"

namespace qgemm::collective {

template <Operands kOperands, Float kOutput, bool kIsExtended>
struct Config {
  static constexpr bool kInteger = kOperands == Operands::kInt8, kExtended = kIsExtended;
  static constexpr bool kPingPong = kInteger && !kExtended;
  using Code = std::conditional_t<kInteger, int8_t, cutlass::float_e4m3_t>;
  using Accumulator = std::conditional_t<kInteger, int32_t, float>;
  using Out = std::tuple_element_t<
      int(kOutput), std::tuple<cutlass::bfloat16_t, cutlass::half_t, float, cutlass::float_e4m3_t>>;
  using Addend = std::conditional_t<sizeof(Out) == 1, cutlass::bfloat16_t, Out>;
  using Source = std::conditional_t<kExtended, Addend, void>;
  using TileShape = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using RowMajor = cutlass::layout::RowMajor;
  using Nodes =
      std::conditional_t<kExtended, ExtendedTrees<TileShape, Out, Addend>, Trees<TileShape, Out>>;
  using Tree = std::conditional_t<kInteger, typename Nodes::ZeroPointed, typename Nodes::Scaled>;
  using Schedule = std::conditional_t<kPingPong, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                                      cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  using EpilogueSchedule = std::conditional_t<kPingPong, cutlass::epilogue::TmaWarpSpecialized,
                                              cutlass::epilogue::TmaWarpSpecializedCooperative>;
  static constexpr int kOutAlignment = 16 / sizeof(Out);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, Accumulator, float, Source, RowMajor,
      16 / sizeof(Addend), Out, RowMajor, kOutAlignment, EpilogueSchedule, Tree>::CollectiveOp;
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

// A node's arguments are its inputs' in order, and then its own. A matrix has `rows` tokens.
template <class C>
typename C::Tree::Arguments tree_arguments(const Gemm& gemm, int rows) {
  using Nodes = typename C::Nodes;
  using Addend = typename C::Addend;
  const auto per_token = [&](auto vector, auto absent) {
    using T = decltype(absent);
    typename Nodes::template PerToken<T>::Arguments node{
        static_cast<const T*>(vector.data), absent, {vector.stride != 0, {}, {}}};
    if constexpr (C::kExtended) cute::get<2>(node.dCol) = rows * vector.stride;
    return node;
  };
  const auto per_channel = [](auto vector, auto absent, auto computed) {
    using T = decltype(absent);
    typename Nodes::template PerChannel<T, decltype(computed)>::Arguments node{
        static_cast<const T*>(vector.data), absent, {{}, vector.stride != 0, {}}};
    if constexpr (C::kExtended) cute::get<2>(node.dRow) = vector.group_stride;
    return node;
  };
  const EpilogueParams& inputs = gemm.epilogue;
  const auto sums = [&] {
    if constexpr (C::kInteger) {
      const auto zero_point = per_token(inputs.zero_point, kNoZeroPoint);
      const auto column_sum = per_channel(inputs.column_sum, kNoColumnSum, int32_t{});
      return typename Nodes::Corrected::Arguments{{}, {zero_point, column_sum, {}}, {}};
    } else {
      return typename Nodes::Accumulator::Arguments{};
    }
  }();
  const auto token_scale = per_token(inputs.token_scale, kNoScale);
  const auto channel_scale = per_channel(inputs.channel_scale, kNoScale, float{});
  if constexpr (C::kExtended) {
    const Extras& extras = gemm.extras;
    const auto bias = per_channel(inputs.bias, Addend(kNoBias), Addend{});
    const bool has_row_bias = extras.row_bias.data, has_residual = extras.residual.data;
    return {{{{token_scale, {channel_scale, sums, {}}, {bias, {inputs.bias_type}}, {}},
              per_token(extras.row_bias, Addend(kNoBias)),
              {extras.row_bias_type, has_row_bias}},
             {has_residual},
             {extras.residual_type, has_residual}},
            {gemm.output, extras.out_scale}};
  } else {
    const auto bias = per_channel(inputs.bias, Addend(kNoBias), float{});
    return {token_scale, {channel_scale, sums, {}}, bias, {}};
  }
}

}  // namespace

template <Operands kOperands, Float kOutput, bool kExtended>
void launch(const Gemm& gemm, Batch batch, const Plan& plan, cudaStream_t stream) {
  using C = Config<kOperands, kOutput, kExtended>;
  using Kernel = typename C::Kernel;
  static SmemLimit limit;
  const void* kernel = reinterpret_cast<const void*>(cutlass_gemm<C>);
  limit.raise(kernel);

  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  const int rows = gemm.m / batch.count;
  const auto strides = [&](auto& to, int64_t pitch, int64_t batch_stride) {
    cute::get<0>(to) = pitch, cute::get<2>(to) = batch.count > 1 ? batch_stride : 0;
  };
  arguments.problem_shape = {rows, gemm.n, gemm.k, batch.count};
  arguments.mainloop.ptr_A = static_cast<const typename C::Code*>(gemm.a.data);
  arguments.mainloop.ptr_B = static_cast<const typename C::Code*>(gemm.b.data);
  arguments.epilogue.ptr_D = static_cast<typename C::Out*>(gemm.out.data);
  strides(arguments.mainloop.dA, gemm.a.pitch, rows * gemm.a.pitch);
  strides(arguments.mainloop.dB, gemm.b.pitch, batch.weights_stride);
  strides(arguments.epilogue.dD, gemm.out.pitch, rows * gemm.out.pitch);
  if constexpr (kExtended) {  // an absent residual is never read, but TMA must describe one
    const Rows<const void> out{gemm.out.data, gemm.out.pitch};
    const auto [source, pitch] = gemm.extras.residual.data ? gemm.extras.residual : out;
    arguments.epilogue.ptr_C = static_cast<const typename C::Source*>(source);
    strides(arguments.epilogue.dC, pitch, rows * pitch);
  }
  if constexpr (!C::kInteger) {  // it counts wgmmas
    arguments.mainloop.mma_promotion_interval = plan.promotion.interval * (kStep / 32);
  }
  arguments.epilogue.thread = tree_arguments<C>(gemm, rows);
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

template void launch<Operands::QGEMM_OPERANDS, Float::QGEMM_OUTPUT, QGEMM_EXTENDED>(const Gemm&,
                                                                                    Batch,
                                                                                    const Plan&,
                                                                                    cudaStream_t);

}  // namespace qgemm::collective
