// The ops of 2:4 weights. They only accept or decline: every error message is Python's.
#include "torch/linear.h"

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

struct LinearArguments {
  View x, kept, scales, meta, bias;
};

// A layer's GEMM, but for what the quantizer and the allocator will give it.
std::optional<SparseGemm> accept_linear(const LinearArguments& given, int64_t k) {
  const auto x = given.x.matrix();
  const auto output = given.x.float_type();
  if (given.x.rank < 2 || !x || !x->has_dense_rows() || x->columns != k || !output) return {};
  std::optional<Gemm> gemm = accept_weight(x->rows, given.kept, given.scales, *output);
  if (!gemm || k % 4 || k != int64_t(2) * gemm->k || !given.scales.has_shape(gemm->n, 1) ||
      !suits_tma(*given.kept.matrix()) || !accept_bias(given.bias, *gemm)) {
    return {};
  }
  gemm->k = k, gemm->a.pitch = round_up<int64_t>(k, 16);
  const SparseGemm sparse{*gemm, static_cast<const uint8_t*>(given.meta.data)};
  const bool has_kernel = gemm->operands == Operands::kE4M3 ||
                          (gemm->operands == Operands::kInt8 && k <= kLongestInt8Sum);
  if (has_kernel && holds_positions(given.meta, sparse)) return sparse;
  return {};
}

MaybeTensor try_linear(const LinearArguments& given, int64_t k) {
  const auto& [x, kept, scales, meta, bias] = given;
  if (!runs_here({}, {&x, &kept, &scales, &meta, &bias})) return {};
  std::optional<SparseGemm> sparse = accept_linear(given, k);
  if (!sparse) return {};
  Gemm& gemm = sparse->gemm;
  const OnDevice device(x.device);
  const MaybeTensor out = allocate_rows(x, gemm.n, x.dtype());
  const Workspace tokens(token_bytes(gemm));
  if (!out || !tokens.data()) return {};

  const cudaStream_t stream = device.stream();
  const Rows<const void> rows{x.data, x.matrix()->row_stride};
  quantize_tiles(place_tokens(gemm, tokens.data(), rows, *x.float_type()), stream);
  gemm.out.data = out->data_ptr();
  launch(*sparse, stream);
  return out;
}

Tensor sparse_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor weight_meta, int64_t k,
                     MaybeTensor bias) {
  if (MaybeTensor out = try_linear({x, weight, weight_scales, weight_meta, bias}, k)) return *out;
  decline("qgemm::_declined__sparse_linear", x, weight, weight_scales, weight_meta, k, bias);
  return declined_result();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("cutlass_scaled_sparse_mm", TORCH_BOX(&cutlass_scaled_sparse_mm));
  library.impl("_sparse_linear", TORCH_BOX(&sparse_linear));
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
