// arithmetic.h as CUTLASS epilogue visitor trees, for CUTLASS's collectives.
//
// A load node takes a scalar or a vector by a run-time stride, and a constant for a null pointer.
// So one tree serves the scaled and bias epilogues, and one both kinds of zero point.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

namespace qgemm {

template <class TileShape, class Out>
struct Trees {
  template <template <class> class Op, class Result, class Compute, class... Inputs>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Op, Result, Compute,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Inputs...>;

  template <class T>
  using PerToken = cutlass::epilogue::fusion::Sm90ColBroadcast<
      0, TileShape, T, T, cute::Stride<bool, cute::_0, cute::_0>, /*Alignment=*/1>;
  template <class T, class Compute = T>
  using PerChannel = cutlass::epilogue::fusion::Sm90RowBroadcast<
      0, TileShape, T, Compute, cute::Stride<cute::_0, bool, cute::_0>, /*Alignment=*/1>;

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

  using Scaled = Dequantize<Accumulator>;
  using ZeroPointed = Dequantize<Subtract<Accumulator, Multiply<int32_t, ZeroPoint, ColumnSum>>>;
};

}  // namespace qgemm
