#include "gemm/launch.h"

#include "cutlass/collective.h"
#include "gemm/dense_launch.h"
#include "plan/catalogue.h"

namespace qgemm {
namespace {

template <class... T>
bool dense_or_scalar(const Vector<T>&... vectors) {
  return ((vectors.stride == 0 || vectors.stride == 1) && ...);
}

template <Operands kOperands>
auto cutlass_launcher(Float output) {
  return output == Float::kBF16   ? collective::launch<kOperands, Float::kBF16>
         : output == Float::kFP16 ? collective::launch<kOperands, Float::kFP16>
                                  : collective::launch<kOperands, Float::kFP32>;
}

}  // namespace

Problem problem_of(const Gemm& gemm) {
  Problem problem{gemm.m, gemm.n, gemm.k, gemm.operands, gemm.output};
  const bool exact = gemm.operands == Operands::kInt8;
  problem.promoted = gemm.token_blocks.data || (!gemm.fast_accum && !exact);
  problem.aligned_output = gemm.aligned_output();
  problem.plain_epilogue = gemm.activation == Activation::kNone &&
                           (!gemm.bias.data || gemm.bias_type == gemm.output) &&
                           dense_or_scalar(gemm.token_scale, gemm.channel_scale, gemm.zero_point,
                                           gemm.column_sum, gemm.bias);
  return problem;
}

Problem problem_of(const SparseGemm& sparse) {
  Problem problem = problem_of(sparse.gemm);
  problem.sparse = true;
  return problem;
}

void launch(const Gemm& gemm, const Plan& plan, int device, cudaStream_t stream) {
  const Kernel& kernel = kCatalogue[plan.kernel];
  if (kernel.family == Family::kDense) return dense::launch(gemm, plan, device, stream);
  const auto launcher = kernel.operands == Operands::kInt8
                            ? cutlass_launcher<Operands::kInt8>(kernel.output)
                            : cutlass_launcher<Operands::kE4M3>(kernel.output);
  launcher(gemm, plan, device, stream);
}

void launch(const SparseGemm& sparse, const Plan& plan, int device, cudaStream_t stream) {
  dense::launch(sparse, plan, device, stream);
}

}  // namespace qgemm
