#include "mx/layer.h"

namespace qgemm::mx {
namespace {

constexpr Element kElement = Element::kE2M1;

// Offsets in bytes. The second product's result takes the place of the first's tokens.
struct Workspace {
  int64_t rows, gated, tokens, bytes;

  Workspace(int64_t choices, int64_t experts, int hidden, int inner, bool halved) {
    constexpr int64_t kCacheLine = 128;
    rows = round_up(4 * experts, kCacheLine);
    gated = rows + round_up(4 * choices, kCacheLine);
    tokens = gated + 2 * (choices << halved) * staged_pitch(kElement, inner);
    bytes = tokens + 2 * (choices << halved) * staged_pitch(kElement, hidden);
  }
};

}  // namespace

int64_t workspace_bytes(int choices, int experts, int hidden, int inner, bool halved) {
  return Workspace(choices, experts, hidden, inner, halved).bytes;
}

void run(const Layer& layer, void* workspace, cudaStream_t stream) {
  moe::Routing routing = layer.routing;
  Product w13 = layer.w13, w2 = layer.w2;
  const int choices = routing.tokens * routing.topk, hidden = w13.k, inner = w2.k;
  const Workspace at(choices, routing.experts, hidden, inner, layer.x.halved);
  char* const base = static_cast<char*>(workspace);
  routing.ends = reinterpret_cast<int*>(base);
  routing.rows = reinterpret_cast<int*>(base + at.rows);

  const auto project = [&](Product& product, int64_t tokens, Rows<void> out) {
    product.m = choices;
    product.tokens = {base + tokens, staged_pitch(kElement, product.k)};
    product.staged = true;
    product.halved = layer.x.halved;
    product.ends = routing.ends;
    product.out = out;
    Problem problem = product.problem();
    problem.rows =
        divide_up<int64_t>(int64_t(problem.rows) * routing.experts, routing.all_experts());
    problem.most_rows = routing.tokens << product.halved;
    multiply(product, problem, stream);
  };
  w13.gated = true;
  w13.gate = layer.gate;
  w2.output = moe::intermediate_of(layer.w2.output);  // a halved token has left room for float32
  scatter(routing, {layer.x, kElement, base + at.tokens}, stream);
  project(w13, at.tokens, {base + at.gated, staged_pitch(kElement, inner)});
  project(w2, at.gated, {base + at.tokens, hidden});
  moe::combine(routing, {base + at.tokens, hidden}, layer.out, hidden, layer.w2.output, stream);
}

}  // namespace qgemm::mx
