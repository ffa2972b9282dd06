// The arrays that the ptr-array kernel reads, with an entry for each group. They lie in a
// workspace, where a kernel of pointers.cu writes them.
#pragma once

#include <cstdint>

#include "formats/types.h"
#include "plan/portable.h"

namespace qgemm::ptr_array {

// Weights are wgmma's A operand in every tile, so a group of a few tokens wastes none of its rows.
// The widest leaves FP8 the registers to promote, and holds 128 or 256 tokens and their spread.
constexpr int kTileChannels = 128, kTileTokens[] = {16, 64, 96, 160};

// A value for each token or each channel. Its stride counts elements, and null data is absent.
struct Values {
  const void* data;
  int64_t stride;
};

// out = token_scale * channel_scale * (a @ b.T) + bias, with a [m, k] and b [n, k]. Any size may
// be 0. Pitches count elements, and the rows of `a` and `b` start on 16 bytes.
struct Group {
  const void *a, *b;
  void* out;
  int64_t a_pitch, b_pitch, out_pitch;
  Values token_scale, channel_scale, bias;
  int m, n, k;
  Float output, bias_type;

  // Whether TMA writes the result. Otherwise each thread stores its own values.
  QGEMM_PORTABLE bool stores_by_tma() const {
    return bytes_of(output) == 2 && out_pitch < kPitchLimit / 2 &&
           (reinterpret_cast<uintptr_t>(out) | 2 * out_pitch | 2 * int64_t(n)) % 16 == 0;
  }

  static constexpr int64_t kPitchLimit = int64_t(1) << 40;  // TMA's, in bytes
};

struct Table {
  struct Shape {
    int channels, tokens, k;
  };

  int count;
  void* tensor_maps;  // each CTA's, which it rewrites as it goes from group to group
  void* sink;         // 16 bytes that TMA writes in place of a result that it cannot
  int* has_work;      // if given, 0 ends the kernel before it looks at any group
  Group* groups;
  const void **weights, **tokens;
  void** outs;
  int64_t *weight_pitches, *token_pitches, *out_pitches;  // an out_pitch of 0 marks the sink
  Shape* shapes;

  QGEMM_PORTABLE void set(int index, const Group& group) const {
    const bool by_tma = group.stores_by_tma();
    groups[index] = group;
    shapes[index] = {group.n, group.m, group.k};
    weights[index] = group.b, weight_pitches[index] = group.b_pitch;
    tokens[index] = group.a, token_pitches[index] = group.a_pitch;
    outs[index] = by_tma ? group.out : sink, out_pitches[index] = by_tma ? group.out_pitch : 0;
  }
};

// Of the weights, the tokens, and the result for each of two warpgroups.
constexpr int kTensorMapsPerCta = 4, kTensorMapBytes = 128;

}  // namespace qgemm::ptr_array
