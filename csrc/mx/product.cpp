#include "mx/product.h"

#include "mx/params.h"
#include "sm90/device.h"
#include "sm90/launch.h"
#include "sm90/tensor_map.h"

namespace qgemm::mx {

void multiply(const Product& product, const Problem& problem, cudaStream_t stream) {
  const Context& context = current_context();
  const Plan& plan = Plans::get(problem, context.index, context.device);
  trace([&] { return describe(plan) + (product.gated ? ", then " + name_of(product.gate) : ""); });
  const Tile& tile = kTiles[plan.tile];
  const Coded& weights = product.weights;
  const Element element = weights.element;
  const int rows = product.rows(), values = step_values(element);

  Params params{};
  params.product = product;
  params.scales = product.scale_bytes();
  const bool full_tiles = !product.ends && (rows < tile.tokens || rows % tile.tokens == 0);
  params.box_tokens = std::min(full_tiles ? tile.tokens : tile.granule(), rows);
  const int row_bytes = element == Element::kE2M1 ? divide_up(product.k, 2) : product.k;
  params.weights = describe_stack(weights.codes.data, product.groups, weights.codes_stride,
                                  {product.n << product.gated, row_bytes}, weights.codes.pitch,
                                  {tile.rows() / 2, kStep});
  params.tokens = describe_matrix(product.tokens.data, 2,
                                  {rows, product.staged ? round_up(product.k, values) : product.k},
                                  product.tokens.pitch, {params.box_tokens, kPanel});
  // Each group that has a token may leave a tile unfilled.
  const int unfilled = std::min(product.groups, product.m);
  params.token_tiles = (rows - unfilled) / tile.tokens + unfilled;
  params.channel_tiles = product.gated ? divide_up<int>(product.out.pitch, tile.rows() / 2)
                                       : divide_up(product.n, tile.rows());
  params.split = plan.split;
  params.stages = plan.stages;
  // L2 fetches 256 bytes at a time. Where rows start elsewhere, a row's first step brings the end
  // of the row before, and that must stay until its last step.
  params.weights_read_once = rows <= tile.tokens * unfilled && weights.codes.pitch % 256 == 0;
  const int size = bytes_of(product.output);
  params.paired_output =
      (reinterpret_cast<uintptr_t>(product.out.data) | product.out.pitch * size) % (2 * size) == 0;

  const void* const kernel = element == Element::kE2M1   ? kernel_for<Element::kE2M1>(plan.tile)
                             : element == Element::kE4M3 ? kernel_for<Element::kE4M3>(plan.tile)
                                                         : kernel_for<Element::kE5M2>(plan.tile);
  static SmemLimit limits[3][kTileCount];
  limits[int(element)][plan.tile].raise(kernel);
  const dim3 grid(params.token_tiles * params.channel_tiles * plan.split);
  launch_dependent(
      kernel, {grid, dim3(tile.threads()), stream, dim3(plan.split), smem_bytes(element, plan)},
      &params);
}

}  // namespace qgemm::mx
