"""Scaled GEMMs, and `linear`."""

from functools import partial

from qgemm._core.epilogue import DENSE_ACTIVATIONS
from tests.stress import plans
from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.support.cases import Gemm, Linear
from tests.support.epilogue_cases import ADDENDS, INT32, UNSCALED, Fused
from tests.support.every_op import ScaledMm
from tests.support.operands import E4M3, E5M2, INT8

PAIRS = [*6 * [(E4M3, E4M3)], *4 * [(INT8, INT8)], (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]
MOST = (700, 700, 3000)
# CUTLASS's kernel needs dense vectors, and rows of `out` that start and end on 16 bytes.
_CUTLASS_LAYOUTS = {
    "out": ["dense", "column_slice", "every_other_row"],
    **{name: ["dense"] for name in ("a_scales", "b_scales", "bias", "azp_adj", "azp")},
}


def activation(dice):
    return dice.pick(*DENSE_ACTIVATIONS) if dice.chance(0.4) else None


def least_shape(blocks):
    """With one block of K, block scales could pass for vectors and want another kernel."""
    return 1, 1, 129 if blocks else 1


def gemm(dice, zero_points=False, writes=None):
    """One of vLLM's ops, or with `writes` qgemm's own."""
    a, b = (INT8, INT8) if zero_points else dice.pick(*PAIRS)
    blocks, out = a != INT8 and dice.chance(0.35), dice.pick(*FLOATS)
    zero_points |= writes is not None and a == INT8 and dice.chance(0.5)
    options = {
        "a_scales": "block" if blocks else dice.pick("token", "tensor"),
        "b_scales": dice.pick("channel", "tensor"),
        "out": out,
        "bias": dice.pick(None, out, *FLOATS),
        "zero_points": dice.pick("token", "tensor") if zero_points else None,
    }
    if writes is None:
        case = Gemm("gemm", a, b, **options)
    else:
        options |= {"activation": activation(dice), "fast_accum": dice.chance(0.7)}
        case = ScaledMm("gemm", a, b, **options, writes=writes)
    if not plans.is_wanted(dice):
        return dice.trial(case, dice.shape(MOST))
    promoted = blocks or not (case.fast_accum or a == INT8)
    plain = case.activation is None and case.bias in (None, out)
    pick = plans.Pick(dice, a, b, out, promoted=promoted, plain_epilogue=plain)
    shape = pick.shape((1, 8 if pick.cutlass else 1, 1), least_shape(blocks))
    return pick.forced(dice.trial(case, shape, _CUTLASS_LAYOUTS if pick.cutlass else None))


def fused(dice, writes):
    """What only `qgemm.scaled_mm` takes."""
    (a, b), batch = dice.pick(*PAIRS), dice.pick(None, None, None, 1, 2, 5)
    blocks = a != INT8 and dice.chance(0.3)
    options = {"zero_points": dice.pick(None, "token", "tensor") if a == INT8 else None}
    if a == INT8 and dice.chance(0.3):
        options |= UNSCALED | {"out": INT32}
    else:
        out = dice.pick(*FLOATS, E4M3, E4M3, E5M2)
        options |= {name: dice.pick(None, None, *FLOATS) for name in ADDENDS}
        options |= {
            "a_scales": "block" if blocks else dice.pick("token", "token", "tensor", None),
            "b_scales": dice.pick("channel", "channel", "tensor", *[None][blocks:]),
            "out": out,
            "activation": activation(dice),
            "fast_accum": dice.chance(0.7),
        }
    case = Fused("fused", a, b, **options, batch=batch, writes=writes)
    extended = case.row_bias or case.residual or case.out not in FLOATS
    if extended and batch is None and plans.is_wanted(dice):
        promoted = case.a_scales == "block" or not (case.fast_accum or a == INT8)
        kind = {"promoted": promoted, "plain_epilogue": False, "extended": True}
        pick = plans.Pick(dice, a, b, case.out, **kind)
        return pick.forced(dice.trial(case, pick.shape((1, 1, 1), least_shape(blocks))))
    return dice.trial(case, dice.shape(MOST, 2 * ELEMENTS // ((batch or 1) + 1)))


def linear_case(dice):
    weight = dice.pick(E4M3, E4M3, E4M3, INT8, INT8, E5M2)
    blocks = weight != INT8 and dice.chance(0.4)
    return Linear(
        "linear",
        weight,
        "block" if blocks else dice.pick("channel", "tensor"),
        x=dice.pick(*FLOATS),
        bias=dice.chance(0.5),
        asymmetric=weight == INT8 and dice.chance(0.5),
        static=dice.chance(0.2),
        activation=activation(dice),
    )


def linear(dice):
    case = linear_case(dice)
    weight, blocks = case.weight, case.weight_scales == "block"
    if not plans.is_wanted(dice):
        return dice.trial(case, dice.shape(MOST))
    codes = INT8 if weight == INT8 else E4M3
    pick = plans.Pick(dice, codes, weight, case.x, promoted=blocks, plain_epilogue=False)
    return pick.forced(dice.trial(case, pick.shape((1, 1, 1), least_shape(blocks))))


SOURCES = [
    Source("cutlass_scaled_mm", gemm, 140, 4, 4),
    Source("cutlass_scaled_mm_azp", partial(gemm, zero_points=True), 50),
    Source("_scaled_mm", partial(gemm, writes=()), 50),
    Source("_scaled_mm_out", partial(gemm, writes=("out",)), 50),
    Source("_scaled_mm", partial(fused, writes=()), 40),
    Source("_scaled_mm_out", partial(fused, writes=("out",)), 80),
    Source("_linear", linear, 50, 2, 4),
]
