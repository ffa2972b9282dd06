// What the product with MX weights decides without a card: its plans, and where it reads scales.
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "cards.h"
#include "expect.h"
#include "mx/product.h"

using namespace qgemm;

namespace {

void every_problem_has_a_plan_that_fits(const Device& device) {
  constexpr int kSmBytes = 228 * 1024, kReservedBytes = 1024;
  std::mt19937 random(3);
  const auto size = [&](double bits) {
    return int(std::exp2(std::uniform_real_distribution(0.0, bits)(random)));
  };
  for (int i = 0; i < 3000; ++i) {
    const auto element = mx::Element(i % 3);
    const int tokens = size(16), groups = i % 2 ? size(10) : 1, topk = std::min(size(3), groups);
    const mx::Problem problem{element,   tokens * topk, size(18), size(17),
                              i % 4 > 0, groups,        tokens};
    const mx::Plan plan = mx::choose(problem, device);
    const mx::Tile& tile = mx::kTiles[plan.tile];
    const int bytes = mx::smem_bytes(element, plan), fitting = kSmBytes / (bytes + kReservedBytes);
    EXPECT(plan.stages >= 2 && plan.stages <= kMostStages, describe(plan));
    EXPECT(plan.split <= divide_up(problem.k, mx::step_values(element)), describe(plan));
    EXPECT(bytes >= tile.smem_bytes(element, plan.stages, plan.split), describe(plan));
    EXPECT(std::min(fitting, tile.most_blocks()) == plan.blocks, describe(plan));
  }
}

// Each aligned chunk from a row's start to well past its end, as the kernel meets them.
void check_chunks_of_row(const mx::ScaleBytes& tensor, const uint8_t* row, int count) {
  const uint8_t* const first = row - reinterpret_cast<uintptr_t>(row) % mx::kChunk;
  for (const uint8_t* from = first; from < row + count + 3 * mx::kChunk; from += mx::kChunk) {
    const int bytes = std::clamp<int>(row + count - from, 0, mx::kChunk);
    if (tensor.can_copy(from, bytes)) {
      const int skew = (mx::kChunk - bytes) % mx::kChunk;
      EXPECT(from >= tensor.begin && from + skew + mx::kChunk <= tensor.end);
      continue;
    }
    EXPECT(from < tensor.begin || (bytes < mx::kChunk && tensor.end - from < 2 * mx::kChunk));
    uint32_t words[4];
    uint8_t expected[mx::kChunk] = {};
    tensor.read(from, bytes, words);
    for (int i = 0; i < bytes; ++i) expected[i] = from + i < tensor.begin ? 0 : from[i];
    EXPECT(std::memcmp(words, expected, mx::kChunk) == 0);
  }
}

void no_chunk_of_scales_reaches_outside_their_tensor() {
  std::mt19937 random(7);
  std::vector<uint8_t> memory(1 << 14);
  for (uint8_t& byte : memory) byte = 1 + random() % 255;
  for (int i = 0; i < 3000; ++i) {
    mx::Product product{};
    product.groups = 1 + random() % 3, product.n = 1 + random() % 4, product.gated = random() % 2;
    product.k = 1 + random() % (i % 2 ? 100 : 5000);
    const int count = (product.k + 31) / 32, rows = product.n * (product.gated ? 2 : 1);
    const int pitch = count + random() % 2 * (random() % 20), stride = rows * pitch + random() % 3;
    const uint8_t *const begin = memory.data() + 32 + random() % 16, *row = nullptr;
    product.weights.scales = {begin, pitch};
    product.weights.scales_stride = stride;
    const mx::ScaleBytes tensor = product.scale_bytes();
    for (int line = 0; line < product.groups * rows; ++line) {
      row = begin + line / rows * stride + line % rows * pitch;
      check_chunks_of_row(tensor, row, count);
    }
    EXPECT(tensor.begin == begin && tensor.end == row + count);
  }
}

}  // namespace

int main() {
  every_problem_has_a_plan_that_fits(kH100);
  every_problem_has_a_plan_that_fits(kSmallestMigSlice);
  no_chunk_of_scales_reaches_outside_their_tensor();
  return testing::finish();
}
