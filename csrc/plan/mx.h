// Picks a tile, a split of K and the stages for a product with MX weights.
#pragma once

#include <string>
#include <tuple>

#include "plan/mx_tile.h"
#include "plan/plan.h"

namespace qgemm::mx {

struct Problem {
  Element element;
  int rows, n, k;  // rows of tokens, as many as are expected in all groups; and rows of weights
  bool staged;
  int groups, most_rows;  // the second of one group, unless a token picks it twice

  auto key() const {
    const auto& [element, rows, n, k, staged, groups, most_rows] = *this;
    return std::tuple{element, rows, n, k, staged, groups, most_rows};
  }
};

struct Plan {
  int tile;    // its index in kTiles
  int split;   // blocks in a cluster, which each take a slice of K
  int blocks;  // that may share an SM
  int stages;
};

// Narrows the choice. A field that is kAny stays free.
struct Pin {
  static constexpr int kAny = qgemm::Pin::kAny;
  int tile = kAny, split = kAny, blocks = kAny;
};

// Throws std::invalid_argument if `pin` leaves no plan.
Plan choose(const Problem& problem, const Device& device, const Pin& pin = {});

// What a block asks for, which also keeps more than `plan.blocks` off its SM.
int smem_bytes(Element element, const Plan& plan);

std::string describe(const Plan& plan);

}  // namespace qgemm::mx
