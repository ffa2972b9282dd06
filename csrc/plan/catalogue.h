// Every GEMM kernel in the library. To add a tile shape, add its width to a list below.
#pragma once

#include <array>
#include <initializer_list>

#include "formats/decoders.h"
#include "formats/types.h"
#include "plan/tile.h"

namespace qgemm {

enum class Family {
  kDense,    // one matrix of weights
  kCutlass,  // a collective of CUTLASS's, for one output type, or if extended one width
  kGrouped,  // each group of tokens has its own weights
  kSparse,   // as kDense, on 2:4 weights
};

struct KernelSpec {
  Family family;
  Operands operands;
  Tile tile;
  Float output;              // of a CUTLASS kernel
  int decoder = kNoDecoder;  // of a mixed-input one, whose `operands` are those of the tokens

  // How much of K a stage holds.
  constexpr int step() const { return tile.token_bytes() / bytes_of(operands); }

  // An FP8 tile that does not promote every step promotes now and then, into a high part. That is
  // float32 where there are registers for it, and else packed bfloat16.
  constexpr bool has_high_part() const { return is_fp8(operands) && !tile.promoted; }
  constexpr int loop_registers() const { return tile.decoding() + 24; }  // ptxas spills below this
  constexpr int float_high_registers() const {
    return has_high_part() ? 2 * tile.accumulators() + loop_registers() : 0;
  }
  // For both parts. A grouped mixed-input tile spills unless it packs all or nothing.
  constexpr int sum_registers() const {
    return packs_high_part() && tile.mixed() && tile.grouped ? 0 : registers() - loop_registers();
  }
  constexpr bool packs_high_part() const { return float_high_registers() > tile.most_registers(); }
  constexpr int registers() const {
    return float_high_registers() > tile.registers() ? tile.most_registers() : tile.registers();
  }
};

namespace detail {

// Rare formats get fewer tiles, to keep the build short.
template <class Add>
constexpr void list_mixed_kernels(int decoder, Operands tokens, Add add) {
  const DecoderSpec& spec = kDecoders[decoder];
  const int panel_k = kStep / bytes_of(tokens), panel_bytes = panel_k * bits_of(spec.element) / 8;
  const auto tiles = [&](Family family, int warpgroups, std::initializer_list<int> widths) {
    for (int width : widths) {
      Tile tile{true, warpgroups, 1, width, false, 1, family == Family::kGrouped};
      // As deep as a swizzled row of weights, unless too few stages would fit.
      const int most = spec.fp8_tokens ? (width > 128 ? 1 : 2)
                       : width > 128   ? 1
                       : width > 64    ? 2
                                       : 4;
      const bool is_tall = warpgroups > 2 && bits_of(spec.element) == 8;
      tile.depth = is_tall ? 1 : std::min(kStep / panel_bytes, most);
      tile.panel_bytes = panel_bytes;
      tile.shares_scales = tokens == Operands::kBF16;
      tile.record_bytes = divide_up(tile.depth * panel_k, spec.span) * spec.record_bytes;
      add(KernelSpec{family, tokens, tile, {}, decoder});
    }
  };
  tiles(Family::kDense, 1, {16, 64});
  tiles(Family::kDense, 2, {128, 256});
  tiles(Family::kGrouped, 1, {16});
  tiles(Family::kGrouped, 2, {128});
  if (spec.element == Element::kE5M2) return;
  tiles(Family::kDense, 1, {32, 128});
  tiles(Family::kDense, 2, {64});
  tiles(Family::kGrouped, 1, {32});
  tiles(Family::kGrouped, 2, {spec.fp8_tokens ? 192 : 256});
  if (!spec.fp8_tokens) tiles(Family::kDense, 3, {128});
  // FP8 decodes too slowly for the tile of three warpgroups, which fills waves for the others.
  if (spec.element == Element::kE4M3) tiles(Family::kDense, 2, {208});
  if (bits_of(spec.element) == 8) return;
  // A narrow tile is bound by decoding, which goes faster with more warps on an SM.
  spec.fp8_tokens ? tiles(Family::kDense, 2, {16, 32}) : tiles(Family::kGrouped, 3, {16, 32});
  tiles(Family::kDense, 2, {192});
  if (spec.fp8_tokens && spec.span < 128) return;
  tiles(Family::kDense, 2, {96, 160, 208});
  tiles(Family::kGrouped, 2, {64});
  // These fill the SMs where clusters of the others cannot, as with 5120 channels.
  tiles(Family::kDense, 3, {16, 32});
  // Zero points for groups of 32 leave this one too few stages.
  if (spec.element != Element::kUint4 || spec.span > 32) tiles(Family::kDense, 3, {64});
  if (spec.fp8_tokens) return;
  tiles(Family::kDense, 2, {112});
  tiles(Family::kDense, 3, {96, 160});
}

// With these few tiles, the cost model puts an LLM's GEMMs within 0.3% of the best tile's time, as
// a mean.
template <class Add>
constexpr void list_extended_kernels(Add add) {
  constexpr bool kSwapped = true, kNotSwapped = false;
  const auto spec = [](Family family, Operands operands, Tile tile, Float output = {}) {
    tile.extended = true;
    tile.grouped = family == Family::kGrouped;
    return KernelSpec{family, operands, tile, output};
  };
  Operands operands{};
  bool promoted = false;
  const auto tiles = [&](Family family, bool swapped, int warpgroups,
                         std::initializer_list<int> widths) {
    for (int width : widths) add(spec(family, operands, {swapped, warpgroups, 1, width, promoted}));
  };

  for (Operands each : {Operands::kE4M3, Operands::kInt8}) {
    operands = each;
    tiles(Family::kDense, kSwapped, 1, {8, 16, 32, 128});
    tiles(Family::kDense, kNotSwapped, 1, {32, 64, 128});
    tiles(Family::kDense, kNotSwapped, 2, {96, 112, 128, 160, 176, 192, 208, 224, 256});
    add(spec(Family::kDense, each, {kNotSwapped, 1, 2, 128, false, /*consumers=*/2}));
    tiles(Family::kGrouped, kSwapped, 1, {32});
    tiles(Family::kGrouped, kNotSwapped, 2, {128, 256});
    for (Float output : {Float::kBF16, is_fp8(each) ? Float::kE4M3 : Float::kFP32}) {
      add(spec(Family::kCutlass, each, {kNotSwapped, 2, 1, 128, false}, output));
    }
  }

  promoted = true;
  operands = Operands::kE4M3;
  tiles(Family::kDense, kSwapped, 1, {8, 16, 32});
  tiles(Family::kDense, kNotSwapped, 1, {32, 64});
  tiles(Family::kDense, kNotSwapped, 2, {48, 64, 96, 112, 128, 160, 192});
  add(spec(Family::kDense, operands, {kNotSwapped, 2, 2, 112, promoted}));
  tiles(Family::kGrouped, kSwapped, 1, {32});
  tiles(Family::kGrouped, kNotSwapped, 2, {128});
  for (Operands each : {Operands::kE4M3xE5M2, Operands::kE5M2, Operands::kE5M2xE4M3}) {
    operands = each;
    tiles(Family::kDense, kNotSwapped, 2, {128});
  }
}

template <class Add>
constexpr void list_kernels(Add add) {
  using Widths = std::initializer_list<int>;
  constexpr bool kSwapped = true, kNotSwapped = false;
  Operands operands{};
  bool promoted = false, grouped = false;
  const auto tiles = [&](bool swapped, int warpgroups, int mma_tiles, Widths widths,
                         int consumers = 1) {
    for (int width : widths) {
      const Tile tile{swapped, warpgroups, mma_tiles, width, promoted, consumers, grouped};
      add(KernelSpec{grouped ? Family::kGrouped : Family::kDense, operands, tile, {}});
    }
  };

  for (Operands each : {Operands::kE4M3, Operands::kInt8}) {
    operands = each;
    tiles(kSwapped, 1, 1, {8, 16, 32, 48, 64, 96, 128});
    tiles(kSwapped, 2, 1, {16, 48, 80, 96, 160, 208});
    tiles(kNotSwapped, 1, 1, {32, 48, 64, 96, 128});
    tiles(kNotSwapped, 2, 1, {32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256});
    tiles(kNotSwapped, 3, 1, {128});
    tiles(kNotSwapped, 1, 2, {96, 112, 128}, /*consumers=*/2);
    for (Float output : {Float::kBF16, Float::kFP16, Float::kFP32}) {
      const Tile ping_pong{kNotSwapped, 1, 2, 128, false, 2},
          cooperative{kNotSwapped, 2, 1, 128, false};
      add(KernelSpec{Family::kCutlass, operands, is_fp8(each) ? cooperative : ping_pong, output});
    }
  }

  promoted = true;
  operands = Operands::kE4M3;
  tiles(kSwapped, 1, 1, {8, 16, 32, 48});
  tiles(kSwapped, 2, 1, {96});
  tiles(kNotSwapped, 1, 1, {32, 48, 64, 96, 128});
  tiles(kNotSwapped, 2, 1, {48, 64, 80, 96, 112, 128, 160, 192});
  tiles(kNotSwapped, 2, 2, {112, 128});

  // E5M2 is rare, so one tile serves it. Only training's gradients, as tokens, get large ones too.
  for (Operands each : {Operands::kE4M3xE5M2, Operands::kE5M2, Operands::kE5M2xE4M3}) {
    operands = each;
    tiles(kNotSwapped, 2, 1, {128});
  }
  tiles(kNotSwapped, 2, 2, {128});
  promoted = false;
  tiles(kNotSwapped, 2, 1, {256});

  grouped = promoted = true;
  operands = Operands::kE4M3;
  tiles(kSwapped, 1, 1, {16, 32, 48});
  tiles(kSwapped, 2, 1, {16, 96});
  tiles(kNotSwapped, 1, 1, {128});
  tiles(kNotSwapped, 2, 1, {128, 192, 256});
  tiles(kNotSwapped, 3, 1, {128});

  promoted = false;
  for (Operands each : {Operands::kE4M3, Operands::kInt8}) {
    operands = each;
    tiles(kSwapped, 1, 1, {16, 32});
    tiles(kSwapped, 2, 1, {16, 64, 128, 256});
    if (is_fp8(each)) tiles(kSwapped, 2, 1, {192});  // the widest with a float32 high part
  }

  const auto sparse_tiles = [&](int depth, int warpgroups, Widths widths) {
    for (int width : widths) {
      Tile tile{kSwapped, warpgroups, 1, width, false};
      tile.sparse = true;
      tile.depth = depth;
      add(KernelSpec{Family::kSparse, operands, tile, {}});
    }
  };
  // A deep stage is faster, wherever enough of them fit.
  constexpr int kDeep = 2, kShallow = 1;
  for (Operands each : {Operands::kE4M3, Operands::kInt8}) {
    operands = each;
    sparse_tiles(kDeep, 1, {16, 32, 64, 96, 128});
    sparse_tiles(kDeep, 2, {128, 160});
    sparse_tiles(kShallow, 2, {208, 256});
    sparse_tiles(kShallow, 3, {128, 176});
  }
  for (Operands each : {Operands::kFP16, Operands::kBF16}) {
    operands = each;
    sparse_tiles(kDeep, 1, {32});
    sparse_tiles(kDeep, 2, {128});
    sparse_tiles(kShallow, 2, {256});
  }

  for (int decoder = 0; decoder < kDecoderCount; ++decoder) {
    const bool fp8 = kDecoders[decoder].fp8_tokens;
    list_mixed_kernels(decoder, fp8 ? Operands::kE4M3 : Operands::kBF16, add);
    if (!fp8) list_mixed_kernels(decoder, Operands::kFP16, add);
  }
  list_extended_kernels(add);
}

}  // namespace detail

constexpr int kKernelCount = [] {
  int count = 0;
  detail::list_kernels([&](const KernelSpec&) { ++count; });
  return count;
}();

inline constexpr auto kCatalogue = [] {
  std::array<KernelSpec, kKernelCount> kernels{};
  int count = 0;
  detail::list_kernels([&](const KernelSpec& kernel) { kernels[count++] = kernel; });
  return kernels;
}();

}  // namespace qgemm
