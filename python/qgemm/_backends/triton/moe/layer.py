"""The MoE layer.

prepare_moe   codes of x, and each choice's local expert
sorted_rows   the choices in the order of their experts    } but for very few choices, each
list_tiles    the schedule that both GEMMs follow          } of which is a tile of its own
grouped_gemm  gathers tokens, and ends in the gated activation
prepare_moe   codes of that
grouped_gemm  scatters its rows back to their choices
reduce        a token's choices times their weights, in float32 and in their order
"""

import torch

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import schedule
from qgemm._backends.triton.gemm.grouped import multiply, tile_rows
from qgemm._backends.triton.moe.prepare import Choices, prepare
from qgemm._backends.triton.moe.routing import sort_choices
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._core.formats import PLAIN, Format, ScaleRule
from qgemm._core.problems import Moe, Reduce

# With this many experts for each choice, so few choices share one that sorting does not pay.
_SPARSE = 4
# Rows of float16, each under the least power of two from 1 up that keeps it finite.
_SCALED_FLOAT16 = Format(
    "float16", formats.FLOAT16, "row", ScaleRule(-(2.0**15), 2.0**15, 0.0, 1.0, power_of_two=True)
)


def unsupported(problem: Moe) -> str | None:
    return formats.unreadable(problem.w13.format) or formats.unreadable(problem.w2.format)


def moe(problem: Moe) -> None:
    out, x, format, w13, w2, w13_bias, w2_bias, gate, weights, topk_ids, expert_map, _ = problem
    (tokens, topk), (count, width, _) = topk_ids.shape, w2.data.shape
    choices, everyone = tokens * topk, count if expert_map is None else len(expert_map)
    rows = tile_rows(choices, everyone, format or PLAIN[x.dtype], w13, w2)
    sparse = tokens == 1 or choices * _SPARSE <= everyone
    tiles = schedule.empty_schedule(choices, rows, x.device) if sparse else None

    served = x.new_empty((tokens, topk, 1), dtype=torch.int8)
    order = x.new_empty(choices, dtype=torch.int32)
    lookup = Choices(topk_ids, expert_map, count, served, order, tiles.table if tiles else None)
    inputs, scales, weighted = x, weights[:, :, None], problem.weighted_inputs
    if weighted:  # so that each choice has an input of its own
        inputs = (x[:, None] * scales).flatten(0, 1).to(torch.float32 if format else x.dtype)
    a = prepare(inputs, format, lookup)
    del inputs
    if tiles is None:
        experts, order, offsets = order, torch.empty_like(order), order.new_empty(count + 1)
        sort_choices(offsets, order, None, experts, topk)
        tiles = schedule.from_ends(offsets[1:], choices, rows, rest=False)

    # What lies between the GEMMs, or waits for the router's weights, may pass float16's range.
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    hidden = x.new_empty((choices, w2.k), dtype=wide)
    multiply(hidden, a, w13, w13_bias, tiles, gather=order, topk=1 if weighted else topk, gate=gate)
    a = prepare(hidden, format or (None if wide == x.dtype else _SCALED_FLOAT16))
    del hidden
    down = x.new_empty((choices, width), dtype=wide)
    multiply(down, a, w2, w2_bias, tiles, scatter=order)
    reduce(Reduce(out, down.view(tokens, topk, width), 1, served, None if weighted else scales))
