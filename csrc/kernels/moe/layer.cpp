#include "kernels/moe/layer.h"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "kernels/grouped/launch.h"
#include "plan/tile.h"

namespace qgemm::moe {
namespace {

// TMA is slow at filling rows past a matrix's edge, so there is room for the last tile's granule.
constexpr int kSpareRows = 32;
constexpr int64_t kLine = 128;  // bytes

// Where a product's quantized tokens lie in the workspace.
struct Input {
  int64_t scales, codes, pitch;
};

// Offsets in bytes. The second product's result takes the place of the first's tokens and result.
struct Workspace {
  int64_t ends, rows, projected, result, bytes = 0;
  Input gated, scattered;

  Workspace(int choices, int experts, int64_t hidden, int64_t inner) {
    const int64_t height = choices + kSpareRows;
    const auto take = [&](int64_t size) {
      return std::exchange(bytes, round_up(bytes + size, kLine));
    };
    const auto input = [&](int64_t k) {
      const int64_t pitch = round_up<int64_t>(k, 16);
      return Input{take(height * 4 * divide_up<int64_t>(k, kScaleBlock)), take(height * pitch),
                   pitch};
    };
    ends = take(4 * experts);
    rows = take(4 * height);
    gated = input(inner);
    result = bytes;
    scattered = input(hidden);
    projected = take(height * 2 * inner * 2);
    bytes = std::max(bytes, result + height * hidden * 2);
  }
};

// Points `product` at its tokens, and returns the quantization that writes them from `source`.
Quantization feed(GroupedGemm& product, char* base, const Input& input, Rows<const void> source,
                  int rows) {
  Gemm& gemm = product.gemm;
  const bool blocks = gemm.channel_blocks.data, integer = gemm.operands == Operands::kInt8;
  auto* const scales = reinterpret_cast<float*>(base + input.scales);
  const int row_scales = blocks ? divide_up(gemm.k, kScaleBlock) : 1;
  gemm.a = {base + input.codes, input.pitch};
  if (blocks) {
    gemm.token_blocks = {scales, row_scales, 1};
  } else {
    gemm.token_scale = {scales, 1};
  }
  const float highest = integer ? 127 : 448;
  return {rows,
          gemm.k,
          source.data,
          source.pitch,
          gemm.output,
          base + input.codes,
          input.pitch,
          integer ? Code::kInt8 : Code::kE4M3,
          1,
          blocks ? kScaleBlock : gemm.k,
          {scales, row_scales, 1},
          {},
          {-highest, highest, 0, FLT_MIN, false, false}};
}

}  // namespace

int64_t workspace_bytes(int choices, int experts, int hidden, int inner) {
  return Workspace(choices, experts, hidden, inner).bytes;
}

void run(const Layer& layer, void* workspace, Planner planner, int device, cudaStream_t stream) {
  Routing routing = layer.routing;
  GroupedGemm w13 = layer.w13, w2 = layer.w2;
  const int choices = routing.tokens * routing.topk, hidden = w13.gemm.k, inner = w2.gemm.k;
  const Workspace at(choices, routing.experts, hidden, inner);
  char* const base = static_cast<char*>(workspace);
  routing.ends = reinterpret_cast<int*>(base + at.ends);
  routing.rows = reinterpret_cast<int*>(base + at.rows);

  const auto multiply = [&](GroupedGemm& product, int64_t result) {
    const int all_experts = std::max(routing.experts, routing.map.data ? routing.map_size : 0);
    product.gemm.m = choices + kSpareRows;
    product.gemm.out = {base + result, product.gemm.n};
    product.bounds = {routing.ends, 1};
    product.clears_rest = false;
    product.expected_rows = int64_t(choices) * routing.experts / all_experts;
    grouped::launch(product, planner(grouped::problem_of(product), device), device, stream);
  };
  scatter(routing, feed(w13, base, at.scattered, layer.x, routing.tokens), stream);
  multiply(w13, at.projected);
  activate_rows(routing, layer.gate,
                feed(w2, base, at.gated, {base + at.projected, 2 * inner}, choices), stream);
  multiply(w2, at.result);
  combine(routing, {base + at.result, hidden}, layer.out, hidden, w2.gemm.output, stream);
}

}  // namespace qgemm::moe
