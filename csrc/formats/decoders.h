// The weight formats that the mixed-input mainloop decodes. Each has a struct in a .cuh beside
// this.
//
// Codes lie in rows, permuted within each 16 bytes so that thread t of a quad finds its part of
// wgmma's register operand in word t:
//
//   weights  tokens   code j of word t is value
//   4-bit    16-bit   8 (j % 4) + 2 t + j / 4
//   8-bit    16-bit   8 (j / 2) + 2 t + j % 2
//   4-bit    FP8      16 (j / 4) + 4 t + j % 4
//
// Codes decode cheaply only into tiny numbers. So each channel's scales are multiplied by the power
// of two that puts the largest in its type's top binade, and the epilogue's channel scale holds the
// power that the largest had. A channel with a scale that is not finite has NaN there. Decoded
// weights are then 2^kExponent times their share of the channel scale.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "plan/portable.h"

namespace qgemm {

enum class Element { kInt4, kUint4, kE2M1, kInt8, kE4M3, kE5M2 };
inline constexpr std::array<std::string_view, 6> kElementNames{"int4", "uint4", "e2m1",
                                                               "int8", "e4m3",  "e5m2"};

constexpr std::optional<Element> element_named(std::string_view name) {
  for (size_t i = 0; i < kElementNames.size(); ++i) {
    if (kElementNames[i] == name) return Element(i);
  }
  return {};
}

QGEMM_PORTABLE constexpr int bits_of(Element element) { return element < Element::kInt8 ? 4 : 8; }

// The first three are Float's. NVFP4's E4M3 scales come four to a record.
enum class ScaleType { kBF16, kFP16, kFP32, kE8M0, kE4M3 };

struct DecoderSpec {
  Element element;
  bool fp8_tokens;
  int span;          // the fewest values of K that it takes a record of scales for
  int record_bytes;  // at most: a scale, and then a zero point of the same size
  int instructions;  // for each wgmma, for the planner
};

// Longer spans come first. A decoder for groups of 32 alone would cost the others 3% at decode.
inline constexpr DecoderSpec kDecoders[] = {
    {Element::kInt4, false, 64, 4, 11},  {Element::kInt4, false, 32, 4, 12},
    {Element::kUint4, false, 64, 8, 16}, {Element::kUint4, false, 32, 8, 18},
    {Element::kE2M1, false, 64, 4, 20},  {Element::kE2M1, false, 32, 1, 17},
    {Element::kInt8, false, 32, 4, 11},  {Element::kE4M3, false, 32, 4, 22},
    {Element::kE5M2, false, 32, 4, 22},  {Element::kInt4, true, 128, 4, 26},
    {Element::kInt4, true, 32, 4, 46},   {Element::kE2M1, true, 32, 1, 46},
    {Element::kUint4, true, 128, 8, 29}, {Element::kUint4, true, 32, 8, 58},
};
constexpr int kDecoderCount = std::size(kDecoders), kNoDecoder = -1;

// The values of K under one record, where each `group` of them has a scale. 0 is the whole row.
constexpr int64_t record_span(int group) {
  return group == 0 ? 1ll << 31 : group == 16 ? 64 : group;
}

// The place in kDecoders of the one for such weights, or kNoDecoder.
constexpr int decoder_for(Element element, bool fp8_tokens, int group) {
  for (int i = 0; i < kDecoderCount; ++i) {
    const DecoderSpec& each = kDecoders[i];
    if (each.element == element && each.fp8_tokens == fp8_tokens &&
        each.span <= record_span(group)) {
      return i;
    }
  }
  return kNoDecoder;
}

}  // namespace qgemm
