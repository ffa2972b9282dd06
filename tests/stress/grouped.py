"""GEMMs grouped by rows, and the ops that describe the groups."""

import itertools
from functools import partial

from tests.stress import plans
from tests.stress.dense import least_shape
from tests.stress.dice import ELEMENTS, FLOATS, UNTRANSPOSED, Source
from tests.support.every_op import NewGrouped
from tests.support.expert_cases import INT32, INT64, Grouped, Masked, Problems
from tests.support.operands import BF16, E4M3, E5M2, FP16, INT8, LAYOUTS
from tests.support.routing_cases import BatchedSizes, SizesFromOffsets, Sorting

_NATIVE_PAIRS = [(E4M3, E4M3), (E4M3, E4M3), (INT8, INT8)]
_OTHER_PAIRS = [(BF16, BF16), (FP16, FP16), (E5M2, E4M3), (E4M3, E5M2)]


def weight_layouts(dice, row_bytes):
    """Hopper leaves to Triton the stacks of weights that TMA cannot read."""
    if not dice.native:
        return LAYOUTS
    return ["column_slice"] if row_bytes % 16 else ["dense", "column_slice", "every_other_row"]


def _sizes(dice, m, count):
    """Many are empty or equal to the whole, and some rows may be in no group."""
    cuts = [dice.own.choice((0, m, *4 * [dice.own.randint(0, m)])) for _ in range(count - 1)]
    ends = sorted([*cuts, dice.own.choice((m, m, dice.own.randint(0, m)))])
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def gemm(dice, kind):
    pairs = _NATIVE_PAIRS + ([] if dice.native else _OTHER_PAIRS)
    vllm = kind is Problems
    a, b = dice.pick(*(pair for pair in pairs if pair[0] in (E4M3, E5M2) or not vllm))
    scales = dice.pick("channel", "tensor", *2 * ["block"][: a != INT8 and not vllm])
    bias = None if vllm else dice.pick(None, *FLOATS)
    case = kind(
        "grouped",
        *(a, b, scales if a.itemsize == 1 else None),
        *(dice.pick(*FLOATS), bias, dice.pick(INT32, INT64)),
    )
    count, blocks = dice.pick(1, 2, 2, 3, 3, 4, 5, 9), case.scales == "block"
    elements, least = 2 * ELEMENTS // (count + 1), (1, 1, max(least_shape(blocks)[2], 2))
    pick = None
    if plans.is_wanted(dice):
        pick = plans.Pick(dice, a, b, case.out, promoted=blocks, groups=count)
        shape = pick.shape((1, 1, 1), least, elements)
    else:
        shape = dice.shape((900, 500, 2000), elements, least=least if dice.native else None)
    layouts = dict.fromkeys(("b", "b_tensors"), weight_layouts(dice, shape[2]))
    if shape[1] == shape[2] and not dice.native:
        layouts["b_tensors"] = UNTRANSPOSED
    trial = dice.trial(case.with_sizes(_sizes(dice, shape[0], count)), shape, layouts)
    return pick.forced(trial) if pick else trial


def masked(dice, writes):
    a, b = dice.pick(*_NATIVE_PAIRS, *([] if dice.native else _OTHER_PAIRS))
    scales = dice.pick("channel", "tensor", *2 * ["block"][: a != INT8])
    count = dice.pick(1, 2, 2, 3, 3, 4, 5, 9)
    least = 1, 1, max(least_shape(scales == "block")[2], 2)
    shape = dice.shape(
        (400, 500, 2000), 2 * ELEMENTS // count, least=least if dice.native else None
    )
    m = shape[0]
    case = Masked(
        "masked",
        *(a, b, scales if a.itemsize == 1 else None),
        *(dice.pick(*FLOATS), dice.pick(None, *FLOATS), dice.pick(INT32, INT64)),
        tuple(dice.own.choice((0, m, *3 * [dice.own.randint(0, m)])) for _ in range(count)),
        writes,
    )
    return dice.trial(case, shape, {"b": weight_layouts(dice, shape[2])})


def description(dice, kind):
    options = {
        Sorting: {"topk": dice.size(8), "padded": dice.chance(0.5), "gated": dice.chance(0.5)},
        SizesFromOffsets: {"swap": dice.chance(0.5)},
        BatchedSizes: {"padded_m": dice.size(100)},
    }
    case = kind("groups", dice.size(300), dice.pick(INT32, INT64), **options[kind])
    return dice.trial(case, dice.shape((500, 1, 1)))


SOURCES = [
    Source("_grouped_mm", partial(gemm, kind=NewGrouped), 30),
    Source("_grouped_mm_out", partial(gemm, kind=Grouped), 50),
    Source("_masked_mm", partial(masked, writes=()), 20),
    Source("_masked_mm_out", partial(masked, writes=("out",)), 50),
    Source("cutlass_moe_mm", partial(gemm, kind=Problems), 20),
    Source("get_cutlass_moe_mm_data", partial(description, kind=Sorting)),
    Source(
        "get_cutlass_moe_mm_problem_sizes_from_expert_offsets",
        partial(description, kind=SizesFromOffsets),
    ),
    Source("get_cutlass_batched_moe_mm_data", partial(description, kind=BatchedSizes)),
]
