#include "moe/layer.h"

#include <algorithm>
#include <cfloat>

#include "gemm/launch.h"
#include "gemm/params.h"
#include "moe/gemv.h"
#include "plan/tile.h"

namespace qgemm::moe {
namespace {

// TMA is slow at filling rows past a matrix's edge. So a GEMM takes whatever follows its tokens
// for the rest of the last tile's granule, whose results it does not write.
constexpr int kSpareRows = 32;
constexpr int64_t kCacheLine = 128;  // bytes

// Of a row's block scales, which TMA reads if they start on 16 bytes.
int scales_pitch(int k) { return round_up(divide_up(k, kScaleBlock), 4); }

// Where a GEMM's quantized tokens lie in the workspace, in bytes.
struct Input {
  int64_t scales, codes, pitch, end;

  Input(int64_t start, int64_t rows, int k)
      : scales(start),
        codes(round_up(scales + rows * 4 * scales_pitch(k), kCacheLine)),
        pitch(round_up(k, 16)),
        end(round_up(codes + rows * pitch, kCacheLine)) {}
};

// Offsets in bytes. Both GEMMs' tokens start at one place, and their results overlap too.
struct Workspace {
  int64_t ends = 0, rows, sources;
  Input scattered, gated;
  int64_t projected, result, bytes;

  Workspace(int64_t choices, int experts, int hidden, int inner, Float tokens)
      : rows(round_up<int64_t>(4 * experts, kCacheLine)),
        sources(rows + round_up(4 * (choices + kSpareRows), kCacheLine)),
        scattered(sources + (sources - rows), choices, hidden),
        gated(scattered.scales, choices, inner),
        projected(std::max(scattered.end, gated.end)),
        result(gated.end),
        bytes(std::max(projected + choices * 2 * inner * bytes_of(intermediate_of(tokens)),
                       result + choices * hidden * bytes_of(intermediate_of(tokens)))) {}

  int64_t readable_rows(const Input& input) const { return (bytes - input.codes) / input.pitch; }
};

// Points `grouped` at its tokens, and returns the quantization that writes them from `source`.
Quantization feed(GroupedGemm& grouped, char* base, const Input& input, Rows<const void> source,
                  Float type, int rows) {
  Gemm& gemm = grouped.gemm;
  const bool blocks = gemm.channel_blocks.data, integer = gemm.operands == Operands::kInt8;
  auto* const scales = reinterpret_cast<float*>(base + input.scales);
  const int row_scales = blocks ? scales_pitch(gemm.k) : 1;
  gemm.a = {base + input.codes, input.pitch};
  if (blocks) {
    gemm.token_blocks = {scales, row_scales, 1};
  } else {
    gemm.epilogue.token_scale = {scales, 1};
  }
  const float highest = integer ? 127 : 448;
  return {rows,
          gemm.k,
          source.data,
          source.pitch,
          type,
          base + input.codes,
          input.pitch,
          integer ? Code::kInt8 : Code::kE4M3,
          1,
          blocks ? kScaleBlock : gemm.k,
          {scales, row_scales, 1},
          {},
          {-highest, highest, 0, FLT_MIN, false, false}};
}

// Whether the first GEMM should gather each token's one row of codes. That spares writing and
// reading a copy for each choice, but warps copy rows far more slowly than TMA does.
bool gathers(const Routing& routing, const Gemm& gemm) {
  // The rows that one warp copies in the time that a tile's weights take to come from DRAM.
  constexpr double kRowsAWarp = 100, kLeastSaving = 0.02;
  const double rows = double(routing.tokens) * routing.topk / routing.all_experts();
  const double saving = 2 * rows * (1 - 1.0 / routing.topk) / gemm.n;  // as a share of the weights
  const int warps = gathering_warps(gemm.channel_blocks.data);
  return gemm.k % kStep == 0 && saving >= kLeastSaving && rows <= warps * kRowsAWarp * (1 + saving);
}

}  // namespace

int64_t workspace_bytes(int choices, int experts, int hidden, int inner, Float tokens) {
  return Workspace(choices, experts, hidden, inner, tokens).bytes;
}

void run(const Layer& layer, void* workspace, cudaStream_t stream) {
  if (suits_gemv(layer)) return run_gemv(layer, workspace, stream);
  Routing routing = layer.routing;
  GroupedGemm w13 = layer.w13, w2 = layer.w2;
  const int choices = routing.tokens * routing.topk, hidden = w13.gemm.k, inner = w2.gemm.k;
  const Float type = w13.gemm.output, intermediate = intermediate_of(type);
  const Workspace at(choices, routing.experts, hidden, inner, type);
  char* const base = static_cast<char*>(workspace);
  routing.ends = reinterpret_cast<int*>(base + at.ends);
  routing.rows = reinterpret_cast<int*>(base + at.rows);

  const auto multiply = [&](GroupedGemm& grouped, const Input& input, Rows<void> result) {
    grouped.gemm.m = std::min<int64_t>(choices + kSpareRows, at.readable_rows(input));
    grouped.gemm.out = result;
    grouped.gemm.output = intermediate;
    grouped.bounds = {routing.ends, 1};
    grouped.clears_rest = false;
    grouped.expected_rows = int64_t(choices) * routing.experts / routing.all_experts();
    launch(grouped, stream);
  };
  int* const sources =
      gathers(routing, w13.gemm) ? reinterpret_cast<int*>(base + at.sources) : nullptr;
  w13.sources = sources;
  const bool gated = w13.gemm.epilogue.gated = layer.gate == activation_named(Silu::kName, true) &&
                                               !w13.gemm.channel_blocks.data &&
                                               intermediate != Float::kFP32;
  const int64_t projected_pitch = gated ? inner : 2 * inner;

  scatter(routing, feed(w13, base, at.scattered, layer.x, type, routing.tokens), sources, stream);
  multiply(w13, at.scattered, {base + at.projected, projected_pitch});
  activate_rows(
      routing, gated ? Activation::kNone : layer.gate,
      feed(w2, base, at.gated, {base + at.projected, projected_pitch}, intermediate, choices),
      stream);
  multiply(w2, at.gated, {base + at.result, hidden});
  combine(routing, {base + at.result, hidden}, layer.out, hidden, type, stream);
}

}  // namespace qgemm::moe
