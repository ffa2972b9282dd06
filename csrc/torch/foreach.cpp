// Lists of GEMMs, for Python's Hopper backend, which has checked each and brought its tensors to
// the layouts that the ptr-array kernel reads.
#include "cutlass/ptr_array/launch.h"
#include "torch/gemm.h"

namespace qgemm::ops {
namespace {

template <class T>
Rows<T> rows_of(const View& view) {
  return {view.data, pitch_of({view.data, view.size(0), view.size(1), view.stride(0), 1})};
}

// Each of `weights` is [N, K], and K may be 0.
void foreach_mm(std::vector<Tensor> outs, Tensor workspace, std::vector<Tensor> tokens,
                std::vector<Tensor> weights, std::vector<MaybeTensor> a_scales,
                std::vector<MaybeTensor> b_scales, std::vector<MaybeTensor> biases) {
  std::vector<Gemm> gemms;
  for (size_t i = 0; i < outs.size(); ++i) {
    const View out(outs[i]), a(tokens[i]), b(weights[i]), bias(biases[i]);
    Gemm gemm{int(a.size(0)),         int(b.size(0)),
              int(a.size(1)),         operands_of(a.code(), b.code()).value(),
              rows_of<const void>(a), rows_of<const void>(b),
              rows_of<void>(out),     out.float_type().value()};
    gemm.epilogue.token_scale = vector_of<float>(a_scales[i]);
    gemm.epilogue.channel_scale = vector_of<float>(b_scales[i]);
    gemm.epilogue.bias = vector_of<void>(bias);
    if (!bias.absent()) gemm.epilogue.bias_type = bias.float_type().value();
    gemms.push_back(gemm);
  }
  const View bytes(workspace);
  ptr_array::launch(gemms, bytes.data, OnDevice(bytes.device).stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def("ptr_array_workspace(int count) -> int");
  library.def(
      "foreach_mm(Tensor(a!)[] out, Tensor(b!) workspace, Tensor[] a, Tensor[] weights, "
      "Tensor?[] a_scales, Tensor?[] b_scales, Tensor?[] biases) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("foreach_mm", TORCH_BOX(&foreach_mm));
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CompositeExplicitAutograd, library) {
  library.impl("ptr_array_workspace", TORCH_BOX(&ptr_array::workspace_bytes));
}

}  // namespace qgemm::ops
