"""The MoE layer, in 16 bits and in every scheme that experts take."""

import torch

from qgemm._core.epilogue import GATED_ACTIVATIONS
from tests.stress import plans
from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.stress.grouped import weight_layouts
from tests.support.expert_cases import INT32, INT64, Layer
from tests.support.mixed_cases import (
    EXPERT_SCHEMES,
    PACKED,
    MxLayer,
    PackedLayer,
    layer_of,
    packed_format,
    packed_layouts,
)
from tests.support.operands import BF16, E4M3, E5M2, FP16, INT8


def _options(dice):
    experts = dice.pick(1, 2, 3, 3, 4, 5, 9)
    return {
        "x": dice.pick(BF16, FP16),
        "bias": dice.chance(0.5),
        "activation": dice.pick("silu", *GATED_ACTIVATIONS),
        "index": dice.pick(INT32, INT64),
        "experts": experts,
        "topk": dice.form.randint(1, min(experts, 4)),
    }


def _trial(dice, case, multiples, least):
    """Some choices name no expert, and some layers hold their experts in another order."""
    most = dice.pick((4, 300, 1200), (700, 150, 400), (300, 100, 1200))
    elements = ELEMENTS // (case.experts + 2)
    is_packed = isinstance(case, PackedLayer)  # which is never empty
    _, n, k = shape = dice.shape(
        most, elements, multiples, least if dice.native or is_packed else None
    )
    rows = {"w13": case.row_bytes(k), "w2": case.row_bytes(n)}
    layouts = {name: weight_layouts(dice, rows[name]) for name in rows}
    trial = dice.trial(case, shape, packed_layouts(*rows) if is_packed else layouts)
    if dice.chance(0.3):
        ids = trial.arguments["topk_ids"]
        ids[dice.draw.integers(0, 4, *ids.shape) == 0] = -1
    if dice.chance(0.2):
        order = torch.randperm(case.experts + 1, generator=dice.draw.generator)
        trial.arguments["expert_map"], trial.layouts["expert_map"] = order.int() - 1, "dense"
    return trial


def layer(dice):
    options = _options(dice)
    weight = dice.pick(E4M3, E4M3, INT8, *([] if dice.native else [E5M2, options["x"]]))
    scales = dice.pick("channel", "tensor", *2 * ["block"][: weight != INT8])
    case = Layer("layer", weight, scales if weight.itemsize == 1 else None, **options)
    promoted, step = case.scales == "block", 8 if dice.native else 1
    trial = _trial(dice, case, (1, step, step), (1, 1, 129 if promoted else 1))
    if not plans.is_wanted(dice):
        return trial
    pick = plans.Pick(dice, weight, weight, case.x, promoted=promoted, groups=case.experts)
    return pick.forced(trial)


def mx_layer(dice):
    case = MxLayer("mxfp4", **_options(dice))
    return _trial(dice, case, (1, 1, 8 if dice.native else 1), (1, 3, 1))


def scheme_layer(dice):
    case, step = layer_of(dice.pick(*EXPERT_SCHEMES), **_options(dice)), 8 if dice.native else 1
    return _trial(dice, case, (1, step, step), (1, 3, 129 if case.scales == "block" else 1))


def packed_layer(dice):
    kind, activations = dice.pick(*PACKED)
    options = _options(dice) | {"group_scales": dice.pick(*FLOATS)}
    case = PackedLayer("packed", kind=kind, activations=activations, **options)
    trial = _trial(dice, case, (1, 8, 8) if dice.native else (1, 1, 1), (1, 1, 1))
    _, inner, hidden = trial.shape
    alike = packed_format(case, inner).prepacked == packed_format(case, hidden).prepacked
    if not (alike and plans.is_wanted(dice)):
        return trial
    return plans.pick_mixed(dice, case, hidden, groups=case.experts).forced(trial)


SOURCES = [
    Source("_fused_moe", packed_layer, 40, 1, 3),
    Source("_fused_moe", layer, 45, 3, 3),
    Source("_fused_moe", mx_layer, 20),
    Source("_fused_moe", scheme_layer, 10),
]
