// The 2:4 sparse GEMM's op. It only accepts or declines: every error message is Python's.
#include "torch/gemm.h"

namespace qgemm::ops {
namespace {

struct Arguments {
  View out, a, kept, meta, a_scales, b_scales, bias;
};

std::optional<Operands> sparse_operands_of(const View& a, const View& kept) {
  if (a.dtype() != kept.dtype()) return {};
  if (a.code() == Code::kE4M3) return Operands::kE4M3;
  if (a.code() == Code::kInt8) return Operands::kInt8;
  if (a.float_type() == Float::kFP16) return Operands::kFP16;
  if (a.float_type() == Float::kBF16) return Operands::kBF16;
  return {};
}

bool holds_positions(const View& meta, const SparseGemm& sparse) {
  if (meta.rank != 3 || meta.dtype() != aoti_torch_dtype_uint8()) return false;
  return meta.size(0) == sparse.spans() && meta.size(1) == sparse.rows() &&
         meta.size(2) == kSpanBytes && meta.stride(0) == meta.size(1) * kSpanBytes &&
         meta.stride(1) == kSpanBytes && meta.stride(2) == 1 &&
         reinterpret_cast<uintptr_t>(meta.data) % 16 == 0;
}

// The GEMM, if the kernels can follow its arguments as they are.
std::optional<SparseGemm> accept(const Arguments& given) {
  if (given.out.rank != 2 || given.a.rank != 2 || given.kept.rank != 2) return {};
  const auto out = given.out.matrix(), a = given.a.matrix(), kept = given.kept.matrix();
  const auto operands = sparse_operands_of(given.a, given.kept);
  const auto output = given.out.float_type();
  if (!out || !a || !kept || !operands || !output) return {};
  if (a->columns % 4 || a->columns != 2 * kept->columns) return {};
  const std::optional<Gemm> gemm = gemm_of(*a, *kept, *operands, *out, *output);
  if (!gemm) return {};

  SparseGemm sparse{*gemm, static_cast<const uint8_t*>(given.meta.data)};
  const bool fits = *operands != Operands::kInt8 || gemm->k <= kLongestInt8Sum;
  if (fits && holds_positions(given.meta, sparse) &&
      accept_scale_vectors(given.a_scales, given.b_scales, sparse.gemm) &&
      accept_bias(given.bias, sparse.gemm)) {
    return sparse;
  }
  return {};
}

void cutlass_scaled_sparse_mm(Tensor out, Tensor a, Tensor bt_nzs, Tensor bt_meta, Tensor a_scales,
                              Tensor b_scales, MaybeTensor bias) {
  const Arguments given{out, a, bt_nzs, bt_meta, a_scales, b_scales, bias};
  if (try_here({&given.out},
               {&given.a, &given.kept, &given.meta, &given.a_scales, &given.b_scales, &given.bias},
               [&] { return try_launch(accept(given), given.out.device); })) {
    return;
  }
  decline("qgemm::_declined_cutlass_scaled_sparse_mm", out, a, bt_nzs, bt_meta, a_scales, b_scales,
          bias);
}

// For Python's Hopper backend, which has checked all but the layouts. Returns whether it ran.
bool sparse_mm(Tensor out, Tensor a, Tensor kept, Tensor meta, Tensor a_scales, Tensor b_scales,
               MaybeTensor bias) {
  const Arguments given{out, a, kept, meta, a_scales, b_scales, bias};
  return try_launch(accept(given), given.out.device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("cutlass_scaled_sparse_mm", TORCH_BOX(&cutlass_scaled_sparse_mm));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "sparse_mm(Tensor! out, Tensor a, Tensor kept, Tensor meta, Tensor a_scales, "
      "Tensor b_scales, Tensor? bias) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("sparse_mm", TORCH_BOX(&sparse_mm));
}

}  // namespace qgemm::ops
