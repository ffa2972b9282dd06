#include "moe/layer.h"

#include <algorithm>
#include <cfloat>

#include "gemm/launch.h"
#include "gemm/params.h"
#include "moe/gemv.h"
#include "moe/mixed_gemv.h"
#include "plan/tile.h"

namespace qgemm::moe {
namespace {

// TMA is slow at filling rows past a matrix's edge. So a GEMM takes whatever follows its tokens
// for the rest of the last tile's granule, whose results it does not write.
constexpr int kSpareRows = 32;
constexpr int64_t kCacheLine = 128;  // bytes

// Of a row's block scales, which TMA reads if they start on 16 bytes.
int scales_pitch(int k) { return round_up(divide_up(k, kScaleBlock), 4); }

// Where a GEMM's tokens lie in the workspace, in bytes.
struct Input {
  int64_t scales, codes, pitch, end;

  Input(int64_t start, const LayerShape& shape, int k)
      : scales(start),
        codes(round_up(scales + shape.choices * 4 * (shape.weight_only ? 1 : scales_pitch(k)),
                       kCacheLine)),
        pitch(shape.weight_only ? 2 * staged_pitch(k) : round_up(k, 16)),
        end(round_up(codes + shape.choices * pitch, kCacheLine)) {}
};

int64_t staged_bytes(const LayerShape& shape) {
  if (!shape.staged) return 0;
  return round_up(std::max(staged_scale_bytes(shape.experts, 2 * shape.inner, shape.hidden),
                           staged_scale_bytes(shape.experts, shape.hidden, shape.inner)),
                  kCacheLine);
}

// Offsets in bytes. Both GEMMs' tokens start at one place, and their results overlap too. But what
// the first requantizes itself lies at the end, and the second's result then at that place.
struct Workspace {
  int64_t staged = 0, ends, rows, sources;
  Input scattered, gated;
  int64_t projected, result, bytes;
  Input requantized;

  explicit Workspace(const LayerShape& shape)
      : ends(staged_bytes(shape)),
        rows(ends + round_up<int64_t>(4 * shape.experts, kCacheLine)),
        sources(rows + round_up(4 * (shape.choices + kSpareRows), kCacheLine)),
        scattered(sources + (sources - rows), shape, shape.hidden),
        gated(scattered.scales, shape, shape.inner),
        projected(std::max(scattered.end, gated.end)),
        result(gated.end),
        bytes(std::max(end_of(projected, shape, 2 * shape.inner),
                       end_of(result, shape, shape.hidden))),
        requantized(bytes - (gated.end - gated.scales), shape, shape.inner) {}

  static int64_t end_of(int64_t start, const LayerShape& shape, int columns) {
    const int64_t column = shape.choices * bytes_of(intermediate_of(shape.tokens));
    return round_up(start + column * columns, kCacheLine);
  }
};

// Points `grouped` at its tokens, and returns the pass that writes them from `source`.
Quantization feed(GroupedGemm& grouped, char* base, const Input& input, Rows<const void> source,
                  Float type, int rows) {
  Gemm& gemm = grouped.gemm;
  const bool blocks = gemm.channel_blocks.data, integer = gemm.operands == Operands::kInt8;
  const int code_bytes = bytes_of(gemm.operands);
  // Only float32 values can be too large for the 16 bits that they are rounded to.
  const bool scaled = code_bytes == 1 || type == Float::kFP32;
  auto* const scales = scaled ? reinterpret_cast<float*>(base + input.scales) : nullptr;
  const int row_scales = blocks ? scales_pitch(gemm.k) : 1;
  gemm.a = {base + input.codes, input.pitch / code_bytes};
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
  if (gemm.mixed.decoder == kNoDecoder) {
    return gemm.k % kStep == 0 && saving >= kLeastSaving &&
           rows <= warps * kRowsAWarp * (1 + saving);
  }
  // Here the copying also takes issue slots from the decoding: about a sixth of a full tile's time,
  // which only a narrow GEMM gains back.
  constexpr double kLeastMixedSaving = 0.15;
  constexpr int kLongestStep = 256, kNarrow = 384;  // channels, for each byte of a token
  const int bytes = bytes_of(gemm.operands);
  const int wider = 8 * bytes / bits_of(kDecoders[gemm.mixed.decoder].element);
  return gemm.k % kLongestStep == 0 && wider * saving >= kLeastMixedSaving &&
         (wider * rows <= warps * kRowsAWarp || gemm.n <= kNarrow * bytes);
}

// Whether the first GEMM's epilogue can join gate and up, in a tile that `gates`.
bool fuses_gate(const Layer& layer) {
  const Gemm& gemm = layer.w13.gemm;
  // Its ups start a block of scales, or their records on 16 bytes, as TMA needs.
  const int unit = gemm.channel_blocks.data           ? kScaleBlock
                   : gemm.mixed.decoder == kNoDecoder ? 8
                                                      : 16;
  return layer.gate.activation == activation_named(Silu::kName, true) && layer.gate.is_plain() &&
         intermediate_of(gemm.output) != Float::kFP32 && gemm.n % (2 * unit) == 0;
}

}  // namespace

int64_t workspace_bytes(const LayerShape& shape) { return Workspace(shape).bytes; }

void run(const Layer& layer, void* workspace, cudaStream_t stream) {
  if (!batch_invariant) {
    if (suits_gemv(layer)) return run_gemv(layer, workspace, stream);
    if (suits_mixed_gemv(layer)) return run_mixed_gemv(layer, workspace, stream);
  }
  Routing routing = layer.routing;
  GroupedGemm w13 = layer.w13, w2 = layer.w2;
  const int choices = routing.tokens * routing.topk, hidden = w13.gemm.k, inner = w2.gemm.k;
  const Float type = w13.gemm.output, intermediate = intermediate_of(type);
  const bool weight_only = bytes_of(w13.gemm.operands) == 2;
  const Workspace at({choices, routing.experts, hidden, inner, type, weight_only,
                      layer.w13_stored.data != nullptr});
  char* const base = static_cast<char*>(workspace);
  routing.ends = reinterpret_cast<int*>(base + at.ends);
  routing.rows = reinterpret_cast<int*>(base + at.rows);

  // Completes a GEMM whose tokens are on their way, and plans it.
  const auto prepare = [&](GroupedGemm& grouped, const MxScales& stored,
                           Rows<void> result) -> Plan {
    Gemm& gemm = grouped.gemm;
    const int64_t pitch = gemm.a.pitch * bytes_of(gemm.operands);
    gemm.m = choices;
    if (stored.data) {
      const Staging staging{{gemm.a.data, pitch}, {}, {}, stored, routing.experts, routing.ends};
      stage(staging, gemm, base + at.staged, stream);
    }
    const int64_t readable = (base + at.bytes - static_cast<const char*>(gemm.a.data)) / pitch;
    gemm.m = std::min<int64_t>(choices + kSpareRows, readable);
    if (grouped.sources && weight_only) gemm.a = layer.x;
    gemm.out = result;
    gemm.output = intermediate;
    grouped.bounds = {routing.ends, 1};
    grouped.clears_rest = false;
    grouped.expected_rows = int64_t(choices) * routing.experts / routing.all_experts();
    return plan_for(problem_of(grouped));
  };
  // A gather takes 32 bits for the pitch of its rows. Stored MX weights need their tokens permuted.
  const bool may_gather =
      !layer.w13_stored.data && layer.x.pitch < INT32_MAX &&
      !(weight_only && routing.weighted_inputs);  // each choice has its own values
  int* const sources = may_gather && gathers(routing, w13.gemm)
                           ? reinterpret_cast<int*>(base + at.sources)
                           : nullptr;
  w13.sources = sources;
  w13.early_bounds = choices > kFewChoices, w2.early_bounds = true;
  scatter(routing, feed(w13, base, at.scattered, layer.x, type, routing.tokens), weight_only,
          sources, stream);

  bool& gated = w13.gemm.epilogue.gated = fuses_gate(layer);
  const Plan plan = prepare(w13, layer.w13_stored, {base + at.projected, w13.gemm.n});
  const Tile& tile = kCatalogue[plan.kernel].tile;
  gated = gated && tile.gates();
  if (gated) w13.gemm.out.pitch = weight_only ? staged_pitch(inner) : inner;
  w2.gemm.a = {w13.gemm.out.data, w13.gemm.out.pitch};
  char* result = base + at.result;
  if (gated && tile.requantizes()) {
    const Quantization job = feed(w2, base, at.requantized, {}, intermediate, choices);
    w13.gemm.out = {job.codes, job.codes_pitch};
    w13.gemm.out_scales = {job.scales.data, scales_pitch(inner)};
    w13.gemm.output = Float::kE4M3;
    result = base + at.scattered.scales;
  } else if (gated && weight_only) {  // those values are the second GEMM's tokens as they are
    result = base + at.scattered.codes;
  }
  launch(w13, plan, stream);
  if (!gated || !(weight_only || tile.requantizes())) {
    activate_rows(routing, gated ? Gate{Activation::kNone} : layer.gate,
                  feed(w2, base, at.gated, w2.gemm.a, intermediate, choices), weight_only, stream);
  }
  launch(w2, prepare(w2, layer.w2_stored, {result, hidden}), stream);
  combine(routing, {result, hidden}, layer.out, hidden, type, stream);
}

}  // namespace qgemm::moe
