// arithmetic.h as CUTLASS epilogue visitor trees, for CUTLASS's collectives.
//
// A load node takes a scalar or a vector by a run-time stride, and a constant for a null pointer.
// So one tree serves the scaled and bias epilogues, and one both kinds of zero point. The
// extended ones add a Gemm's Extras and a batch. Each takes a minute to compile, so it serves all
// types of one width: nodes.cuh gives their bits a meaning at run time.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "cutlass/nodes.cuh"

namespace qgemm {

template <class TileShape, class Out, class BatchStride = cute::_0>
struct Trees {
  template <template <class> class Op, class Result, class Compute, class... Inputs>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Op, Result, Compute,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Inputs...>;

  template <class T>
  using PerToken = cutlass::epilogue::fusion::Sm90ColBroadcast<
      0, TileShape, T, T, cute::Stride<bool, cute::_0, BatchStride>, /*Alignment=*/1>;
  template <class T, class Compute = T>
  using PerChannel = cutlass::epilogue::fusion::Sm90RowBroadcast<
      0, TileShape, T, Compute, cute::Stride<cute::_0, bool, BatchStride>, /*Alignment=*/1>;

  template <class T, class A, class B>
  using Multiply = Apply<cutlass::multiplies, T, T, A, B>;
  template <class A, class B>
  using Subtract = Apply<cutlass::minus, int32_t, int32_t, A, B>;
  template <class A, class B, class C>
  using MultiplyAdd = Apply<cutlass::homogeneous_multiply_add, Out, float, A, B, C>;

  using Accumulator = cutlass::epilogue::fusion::Sm90AccFetch;
  using TokenScale = PerToken<float>;
  using ChannelScale = PerChannel<float>;
  using Bias = PerChannel<Out, float>;
  using ZeroPoint = PerToken<int32_t>;
  using ColumnSum = PerChannel<int32_t>;

  template <class Acc>
  using Dequantize = MultiplyAdd<TokenScale, Multiply<float, ChannelScale, Acc>, Bias>;

  using Corrected = Subtract<Accumulator, Multiply<int32_t, ZeroPoint, ColumnSum>>;

  using Scaled = Dequantize<Accumulator>;
  using ZeroPointed = Dequantize<Corrected>;
};

// Both biases and the residual are as wide as an `Addend`.
template <class TileShape, class Out, class Addend>
struct ExtendedTrees : Trees<TileShape, float, int64_t> {
  using Base = Trees<TileShape, float, int64_t>;
  template <class Function, class... Inputs>
  using Map = cutlass::epilogue::fusion::Sm90EVT<nodes::Map<Function>, Inputs...>;
  template <class Sum, class Bits>
  using Plus = Map<nodes::AddBits, Sum, Bits>;

  using Bias = Map<nodes::Widen, typename Base::template PerChannel<Addend>>;
  using RowBias = typename Base::template PerToken<Addend>;
  using Residual = nodes::OptionalSource<Addend>;

  template <class Acc>
  using Dequantize = typename Base::template MultiplyAdd<
      typename Base::TokenScale,
      typename Base::template Multiply<float, typename Base::ChannelScale, Acc>, Bias>;
  template <class Acc>
  using Extended = Map<nodes::Output<Out>, Plus<Plus<Dequantize<Acc>, RowBias>, Residual>>;

  using Scaled = Extended<typename Base::Accumulator>;
  using ZeroPointed = Extended<typename Base::Corrected>;
};

}  // namespace qgemm
