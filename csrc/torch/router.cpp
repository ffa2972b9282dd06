// qgemm.fused_router. It only accepts or declines.
#include "router/router.h"

#include <cmath>
#include <stdexcept>

#include "torch/abi/allocate.h"
#include "torch/gemm.h"

namespace qgemm::ops {
namespace {

struct Arguments {
  View x, weight, logit_bias, score_bias;
  int64_t topk;
  std::string scoring;
  int64_t groups, topk_groups;
  bool renormalize;
  double scale;
};

bool accept_bias(const View& given, int experts, ExpertBias& bias) {
  if (given.absent()) return true;
  if (!given.float_type() || !given.has_shape(experts)) return false;
  bias = {vector_of<void>(given), *given.float_type()};
  return true;
}

// The router, but for its results.
std::optional<Router> accept(const Arguments& given) {
  const auto& [x, weight, logit_bias, score_bias, topk, scoring, groups, topk_groups, renormalize,
               scale] = given;
  const auto tokens = x.matrix(), rows = weight.matrix();
  if (x.rank < 2 || !tokens || !tokens->has_dense_rows() || !x.float_type()) return {};
  if (!weight.absent() &&
      !(weight.rank == 2 && rows && rows->columns == tokens->columns && !x.is_float32() &&
        weight.dtype() == x.dtype() && rows->has_dense_rows() && rows->columns % kPacket == 0 &&
        has_packets(x.data, tokens->row_stride, 2) &&
        has_packets(weight.data, rows->row_stride, 2))) {
    return {};
  }
  const int64_t experts = rows ? rows->rows : tokens->columns;
  if (experts > kMostRouterExperts || groups < 1 || groups > kMostRouterChoices ||
      experts % groups || topk_groups < 1 || topk_groups > groups || topk < 1 ||
      topk > kMostRouterChoices || topk > experts / groups * topk_groups || !std::isfinite(scale) ||
      (scoring != "softmax" && scoring != "sigmoid")) {
    return {};
  }
  Router router{int(tokens->rows), int(tokens->columns),         int(experts),
                int(topk),         {x.data, tokens->row_stride}, *x.float_type()};
  if (rows) router.weight = {weight.data, rows->row_stride};
  router.softmax = scoring == "softmax", router.renormalize = renormalize, router.scale = scale;
  router.groups = groups, router.topk_groups = topk_groups;
  if (!accept_bias(logit_bias, experts, router.logit_bias) ||
      !accept_bias(score_bias, experts, router.score_bias)) {
    return {};
  }
  return router;
}

void run(Router router, const Tensor& weights, const Tensor& ids, int device) {
  router.weights = static_cast<float*>(weights.data_ptr());
  router.ids = static_cast<int32_t*>(ids.data_ptr());
  launch_router(router, OnDevice(device).stream());
}

std::optional<TwoTensors> try_router(const Arguments& given) {
  const View& x = given.x;
  if (!runs_here({}, {&x, &given.weight, &given.logit_bias, &given.score_bias})) return {};
  const std::optional<Router> router = accept(given);
  if (!router || (router->weight.data && router->tokens > kMostRouterTokens && !batch_invariant)) {
    return {};
  }
  const MaybeTensor weights = allocate_rows(x, given.topk, aoti_torch_dtype_float32());
  const MaybeTensor ids = allocate_rows(x, given.topk, aoti_torch_dtype_int32());
  if (!weights || !ids) return {};
  run(*router, *weights, *ids, x.device);
  return TwoTensors{*weights, *ids};
}

TwoTensors fused_router(Tensor x, MaybeTensor weight, int64_t topk, StringHandle scoring_name,
                        MaybeTensor logit_bias, MaybeTensor score_bias, int64_t groups,
                        int64_t topk_groups, bool renormalize, double scale) {
  const Name scoring = take_string(scoring_name);
  if (const auto results = try_router({x, weight, logit_bias, score_bias, topk, *scoring, groups,
                                       topk_groups, renormalize, scale})) {
    return *results;
  }
  decline("qgemm::_declined__fused_router", x, weight, topk, address_of(scoring), logit_bias,
          score_bias, groups, topk_groups, renormalize, scale);
  return declined_results();
}

// For Python's Hopper backend, which has checked the call.
void router(Tensor weights, Tensor ids, Tensor x, MaybeTensor weight, StringHandle scoring,
            MaybeTensor logit_bias, MaybeTensor score_bias, int64_t groups, int64_t topk_groups,
            bool renormalize, double scale) {
  const Arguments given{
      x,      weight,      logit_bias,  score_bias, ids.size(1), take_string(scoring),
      groups, topk_groups, renormalize, scale};
  const std::optional<Router> accepted = accept(given);
  if (!accepted) throw std::logic_error("qgemm_hopper's router takes only canonical arguments");
  run(*accepted, weights, ids, given.x.device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qgemm, CUDA, library) {
  library.impl("_fused_router", TORCH_BOX(&fused_router));
}

STABLE_TORCH_LIBRARY_FRAGMENT(qgemm_hopper, library) {
  library.def(
      "router(Tensor! weights, Tensor! ids, Tensor x, Tensor? weight, str scoring, "
      "Tensor? logit_bias, Tensor? score_bias, int groups, int topk_groups, bool renormalize, "
      "float scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(qgemm_hopper, CUDA, library) {
  library.impl("router", TORCH_BOX(&router));
}

}  // namespace qgemm::ops
