// The shape of one CTA's work, and the registers and shared memory that it takes.
#pragma once

#include <algorithm>
#include <numeric>

#include "epilogue/params.h"
#include "plan/portable.h"

namespace qgemm {

constexpr int kStep = 128;            // bytes of K in a pipeline stage: one swizzled row
constexpr int kScaleBlock = 128;      // weight rows that share a block scale
constexpr int kMmaRows = 64;          // of one wgmma
constexpr int kStripRows = 16;        // of those, in one warp
constexpr int kChunkColumns = 64;     // of a strip, written to memory at a time
constexpr int kChunkBytes = 2048;     // the same, as 16-bit values
constexpr int kSmemAlignment = 1024;  // of a swizzled tile
constexpr int kWholeSm = 227 * 1024;  // the most shared memory that a CTA may have
constexpr int kHalfSm = 113 * 1024;   // the most that lets two CTAs share an SM
constexpr int kProducerRegisters = 40;
constexpr int kMostStages = 16, kMostGranules = 8;
// A band of tokens this tall makes a wave of tiles about square.
constexpr int kBandTokens = 2048;

// The positions of 2:4 weights are stored in spans of this much K, at 8 bytes a row.
constexpr int kSpan = 64, kSpanBytes = 8;
constexpr int kStripSpanBytes = kStripRows * kSpanBytes;

// A grouped kernel's table of groups, at the end of its shared memory.
constexpr int kTableHeadBytes = 256;
constexpr int table_bytes(int groups) { return groups ? kTableHeadBytes + 12 * groups : 0; }

// Each warpgroup multiplies `mma_tiles` MMA tiles of 64 rows by `width` columns. Rows are tokens
// and columns are channels, unless `swapped`: then a few tokens still fill wgmma's 64 rows.
struct Tile {
  bool swapped;
  int warpgroups, mma_tiles, width;
  bool promoted;      // each step's partial sum is scaled and added in float32
  int consumers = 1;  // two take turns at tiles (ping-pong), and hide each other's epilogue
  bool grouped = false;
  bool sparse = false;  // the weights are 2:4, which wgmma takes only of a swapped tile
  int depth = 1;        // panels in a stage: each is one swizzled row of every token
  // For a mixed-input tile, each channel's bytes of codes in a panel, and of scales in a stage.
  int panel_bytes = 0, record_bytes = 0;
  bool shares_scales = false;  // its mainloop takes a part of the channels' scales, at its start
  bool extended = false;       // its epilogue takes a Gemm's Extras, and writes any type

  constexpr bool mixed() const { return panel_bytes > 0; }
  constexpr int rows() const { return kMmaRows * warpgroups * mma_tiles; }
  constexpr int tokens() const { return swapped ? width : rows(); }
  constexpr int channels() const { return swapped ? rows() : width; }
  constexpr int warps() const { return 4 * warpgroups; }  // of one ping-pong consumer
  constexpr int threads() const { return 128 * (warpgroups * consumers + 1); }

  // A group's tokens are divided among its tiles in granules, and a tile loads only those that it
  // has. A tile that `narrows` also uses the narrowest wgmma that covers them.
  constexpr int granule() const {
    return round_up(divide_up(tokens(), mixed() ? 4 : kMostGranules), 16);
  }
  constexpr bool narrows() const { return grouped && swapped && !promoted; }
  // In a tile that `skips`, a warpgroup with no tokens multiplies nothing.
  constexpr bool skips() const { return grouped && !swapped && promoted && warpgroups > 1; }

  // Whether one warpgroup may end a tile before the other, so that their epilogues do not coincide.
  constexpr bool leads() const {
    return warpgroups == 2 && width >= 96 && !promoted && !sparse && !mixed();
  }

  // Whether its warps store a tile one after the other, during the next. Only the largest gain.
  constexpr bool takes_turns() const {
    return promoted && !grouped && !extended && mma_tiles == 2 && width == 128;
  }

  // Runs of channels that lie in one scale block, wherever the tile starts.
  constexpr int run_length() const { return std::gcd(channels(), kScaleBlock); }
  constexpr int runs() const { return channels() / run_length(); }

  // Block scales arrive in batches of steps: for each, a scale a token and then one a run.
  constexpr int batch_steps() const { return tokens() <= 32 ? 16 : 8; }
  constexpr int step_scales() const { return round_up(tokens() + runs(), 4); }
  constexpr int batch_scales() const { return promoted ? batch_steps() * step_scales() : 4; }

  // Registers of a consumer thread.
  constexpr int accumulators() const { return mma_tiles * width / 2; }
  constexpr int factors() const { return swapped ? width / 4 : 2 * runs(); }
  // The widest promoted MMA tiles leave registers for the partial sums of only half their columns.
  constexpr int parts() const { return promoted && width > 192 ? 2 : 1; }
  // Two batches of decoded weights, their codes and their scales.
  constexpr int decoding() const { return !mixed() ? 0 : depth > 1 ? 52 : 32; }
  constexpr int least_registers() const {
    constexpr int kAddressing = 40;  // ptxas spills below this
    const int promoting = promoted ? (width / 2 + factors()) / parts() : 0;
    return accumulators() + promoting + decoding() + kAddressing;
  }
  constexpr int registers_at_launch(int ctas) const {
    return std::min(65536 / (ctas * threads()), 255) / 8 * 8;
  }
  constexpr bool fits_twice() const { return least_registers() <= registers_at_launch(2); }
  constexpr int most_registers() const {  // once the producers have lent theirs
    const int all = fits_twice() ? registers_at_launch(2) * threads() / 128 : 512;
    return std::min((all - kProducerRegisters) / (warpgroups * consumers) / 8 * 8, 248);
  }
  constexpr int registers() const {
    return fits_twice() ? registers_at_launch(2) : most_registers();
  }

  // A promoted tile with registers to spare multiplies one step while it adds the one before.
  constexpr int partials() const { return registers() - least_registers() >= width / 2 ? 2 : 1; }

  // A finished tile waits to be written in `slots` chunks of shared memory a warp, and the rest of
  // it in spare registers.
  constexpr int chunks() const { return mma_tiles * divide_up(width, kChunkColumns); }
  constexpr int slots() const {
    if (promoted) return chunks();
    return std::max(1, chunks() - (registers() - least_registers()) / (kChunkBytes / 128));
  }

  // What a stage holds of each token, and of each channel. 16-bit weights have only half as many
  // positions as there is room for.
  constexpr int token_bytes() const { return depth * kStep; }
  constexpr int weight_bytes() const {
    return mixed() ? depth * panel_bytes : sparse ? token_bytes() / 2 : kStep;
  }
  constexpr int position_bytes() const { return sparse ? token_bytes() / kSpan * kSpanBytes : 0; }
  constexpr int channel_bytes() const { return weight_bytes() + position_bytes(); }
  constexpr int scale_bytes() const { return round_up(channels() * record_bytes, kSmemAlignment); }

  // Shared memory is a header, then the stages, then the warps' scratch.
  constexpr int stage_bytes() const {
    return tokens() * token_bytes() + channels() * channel_bytes() + scale_bytes();
  }
  constexpr int most_stages() const { return std::min(kMostStages, kWholeSm / stage_bytes()); }
  // An expert's K may be so short that several tiles pass in the time of one load.
  constexpr int vector_sets() const { return !grouped ? 1 + shares_scales : tokens() > 64 ? 2 : 4; }
  // A gated tile takes `zipped_rows` gates, then their ups, and so on. One that holds a whole scale
  // block of each also quantizes their products.
  constexpr bool gates() const { return (narrows() && !extended) || requantizes(); }
  constexpr bool requantizes() const {
    return grouped && promoted && !swapped && !extended && mma_tiles == 1 &&
           width == 2 * kScaleBlock;
  }
  constexpr int zipped_rows() const { return requantizes() ? kScaleBlock : kStripRows / 2; }
  constexpr bool has_zero_points() const {
    return !promoted && (!grouped || extended) && !sparse && !mixed();
  }
  constexpr int header_bytes() const {
    const int set_bytes = vector_bytes(tokens(), channels(), has_zero_points(), extended) + 48;
    const int rest = 8 * batch_scales() + 48 + grouped * 4 * tokens();  // with a gather's sources
    return round_up(16 * most_stages() + vector_sets() * set_bytes + rest, kSmemAlignment);
  }
  constexpr int partial_bytes() const { return 32 * 4 * accumulators(); }  // a warp's, in split-K
  constexpr int warp_scratch_bytes(int split) const {
    return std::max(slots() * kChunkBytes, (split - 1) * partial_bytes());
  }
  constexpr int smem_bytes(int stages, int split) const {
    return header_bytes() + stages * stage_bytes() +
           divide_up(warps() * consumers, split) * warp_scratch_bytes(split);
  }
};

}  // namespace qgemm
