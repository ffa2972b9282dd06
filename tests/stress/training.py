"""The quantizer and the grouped GEMMs of `qgemm.training`."""

from functools import partial

from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.support.gradient_cases import FLOATS as PLAIN
from tests.support.gradient_cases import (
    GATES,
    GateQuantizer,
    GroupedGradient,
    GroupedMatmul,
    GroupQuantizer,
    PickedQuantizer,
)
from tests.support.operands import BF16, FP16
from tests.training.training_oracles import RECIPES

# Each recipe's activation or gradient, and what it meets.
_PAIRS = [
    *((kind, kind) for kind in (*PLAIN, "mxfp8_e4m3", "mxfp4", "hifloat8", "fp8", "fp8_block")),
    *(("mxfp8_e5m2", "mxfp8_e4m3"), ("fp8_e5m2", "fp8")),
]
_MOST, _ELEMENTS = (700, 300, 400), ELEMENTS // 3


def _trial(dice, case, multiples=(1, 1, 1)):
    """Codes and scales come only from the quantizers, and keep their layout."""
    coded = () if case.a in PLAIN else ("a", "a_scales", "b", "b_scales")
    shape = dice.shape(_MOST, _ELEMENTS, multiples)
    return dice.trial(case, shape, {name: ["dense"] for name in coded})


def quantizer(dice):
    """Hopper's kernel takes only blocks, of 16-bit values in whole packets."""
    recipes, dtypes = (["fp8_block"], (BF16, FP16)) if dice.native else (RECIPES, FLOATS)
    options = dice.pick(*recipes), dice.chance(0.5), dice.pick(*dtypes), dice.size(6)
    case = dice.pick(GroupQuantizer, PickedQuantizer)("quantizer", *options)
    shape = dice.shape((700, 1, 400), _ELEMENTS, (1, 1, 8 if dice.native else 1))
    return dice.trial(case, shape, {"x": ["dense"]} if dice.native else None)


def gate(dice):
    """A Hadamard transform of its values would round, so the oracle's codes might differ."""
    recipe = dice.pick(*(name for name, each in RECIPES.items() if not each.with_rht))
    options = recipe, dice.chance(0.5), dice.pick(*FLOATS), dice.size(6)
    case = GateQuantizer("gate", *options, dice.pick(*GATES), dice.chance(0.3))
    return dice.trial(case, dice.shape((700, 1, 200), _ELEMENTS // 2))


def matmul(dice):
    a, b = dice.pick(*_PAIRS)
    options = dice.pick(*FLOATS), dice.chance(0.5), dice.size(5)
    return _trial(dice, GroupedMatmul("matmul", a, b.replace("block", "square"), *options))


def gradient(dice, writes):
    if dice.native:
        options = dice.pick(*FLOATS), dice.size(5), writes
        case = GroupedGradient("gradient", "fp8_block", "fp8_block", *options)
        return _trial(dice, case, (1, 4, 8))
    a, b = dice.pick(*_PAIRS)
    dense = a in (*PLAIN, "fp8_block") and dice.chance(0.3)
    options = dice.pick(*FLOATS), None if dense else dice.size(5), writes
    return _trial(dice, GroupedGradient("gradient", a, b, *options))


SOURCES = [
    Source("_quantize_groups", quantizer, 2, 3, 3),
    Source("_quantize_gate", gate),
    Source("_gemm", matmul, 0, 3, 3),
    Source("_wgrad", partial(gradient, writes=()), 2, 3, 3),
    Source("_wgrad_add", partial(gradient, writes=("out",)), 1),
]
