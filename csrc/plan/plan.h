// Picks a kernel and a schedule for a GEMM. Nothing here needs CUDA or torch.
#pragma once

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "formats/decoders.h"
#include "formats/types.h"
#include "plan/raster.h"

namespace qgemm {

struct Problem {
  int m, n, k;  // each at least 1
  Operands operands = Operands::kE4M3;
  Float output = Float::kBF16;
  bool promoted = false;       // block scales, or fast_accum=False
  bool aligned_output = true;  // each row starts and ends on 16 bytes
  bool plain_epilogue = true;  // whether CUTLASS has a tree for it, and can take its groups
  // A grouped GEMM has these. Only the device knows how many of its m rows each group has.
  int groups = 0, expected_rows = 0;
  bool sparse = false;  // whether the weights are 2:4
  int decoder = kNoDecoder;
  bool invariant = false;  // whether every plan, for any m, must give a token the same bits
  bool extended = false;   // whether it needs an extended tile's epilogue
  // The room that each masked group has. `expected_rows` is then m for a batch, or 0 if unknown.
  int group_rows = 0;
  bool requantized = false;  // by the tile if it `requantizes`, and else by a pass of its own

  // The binding makes a new field an error here, until it joins the key.
  auto key() const {
    const auto& [m, n, k, codes, output, promoted, aligned, plain, groups, rows, sparse, decoder,
                 invariant, extended, room, requantized] = *this;
    return std::tuple{m,      n,    k,      codes,   output,    promoted, aligned, plain,
                      groups, rows, sparse, decoder, invariant, extended, room,    requantized};
  }
};

// A grouped kernel keeps a table of its groups in shared memory.
constexpr int kMostGroups = 4096;

constexpr int kLargestCluster = 8;

// clusters[c - 1] clusters of c CTAs fit at once, at a CTA an SM. A cluster stays inside one
// GPC, and GPCs differ in size from card to card, so large clusters leave some SMs idle.
struct Device {
  std::array<int, kLargestCluster> clusters;
  // Of its memory, and of one SM's tensor cores, as multiples of an H100 SXM's.
  double bandwidth = 1, tensor_rate = 1;

  int sms() const { return clusters[0]; }
};

enum class Occupancy {
  kAlone,        // a CTA takes all of its SM's shared memory
  kRoomForNext,  // it takes half, so that the next kernel's CTA can start beside it
  kPaired,       // it takes half, and another CTA of the same kernel takes the rest
};

// When a kernel with a high part promotes, in steps of K.
struct Promotion {
  int interval;
  int stagger;  // how much sooner each warpgroup does it than the one before
};

struct Plan {
  int kernel;  // its index in the catalogue
  // A cluster's extent. CTAs that differ only in tokens share a load of weights, and the other
  // way round. CTAs along `split` each take a split of K.
  int cluster_tokens, cluster_channels, split;
  Occupancy occupancy;
  int stages;
  int clusters;   // in the grid
  Raster raster;  // of one tile of tokens, if grouped
  Promotion promotion{};
  int lead = 0;  // in steps, of a tile that `leads`

  int cluster_size() const { return cluster_tokens * cluster_channels * split; }
};

// Narrows the choice, for tests and sweeps. A field that is kAny stays free.
struct Pin {
  static constexpr int kAny = -1;
  int kernel = kAny, cluster_tokens = kAny, cluster_channels = kAny, split = kAny, occupancy = kAny;
  int promotion_terms = kAny, stagger = kAny;  // these replace the planner's own, for timing them
};

// Every plan that can compute `problem`.
std::vector<Plan> candidates(const Problem& problem, const Device& device, const Pin& pin = {});

// The candidate with the least estimated time. Throws std::invalid_argument if `pin` leaves none.
Plan choose(const Problem& problem, const Device& device, const Pin& pin = {});

std::string describe(const Plan& plan);

}  // namespace qgemm
