"""vLLM's quantizers, and `quantize` in the formats with float32 scales."""

from tests.stress.dice import FLOATS, Source
from tests.support.cases import GroupFp8, Quantize, Static, TensorFp8, TokenFp8, TokenInt8
from tests.support.operands import E4M3, INT8


def _source(op, make):
    """`make` takes the dice and the input's dtype."""

    def draw(dice):
        case = make(dice, dice.pick(*FLOATS))
        return dice.trial(case, dice.shape(dice.pick((600, 1, 1200), (12, 1, 40000))))

    return Source(op, draw, hopper=25)


def _static_fp8(dice, x):
    return Static("static", x, E4M3, dice.pick("tensor", "token", "channel"))


def _static_int8(dice, x):
    return Static("static", x, INT8, azp=dice.own.randint(-200, 200) if dice.chance(0.5) else None)


def _groups(dice, x):
    size = dice.pick(128, 128, 64, 32, 256, 100, 7)
    return GroupFp8("groups", x, size, ue8m0=dice.chance(0.3), column_major=dice.chance(0.5))


def _quantize(dice, x):
    if dice.chance(0.4):
        return Quantize("blocks", x, "fp8_block", block=dice.pick((1, 128), (128, 128)))
    return Quantize("rows", x, dice.pick("fp8", "fp8_e5m2", "int8"), dice.pick(-1, None))


SOURCES = [
    _source("static_scaled_fp8_quant", _static_fp8),
    _source("static_scaled_int8_quant", _static_int8),
    _source("dynamic_scaled_fp8_quant", lambda dice, x: TensorFp8("tensor", x)),
    _source(
        "dynamic_per_token_scaled_fp8_quant",
        lambda dice, x: TokenFp8("tokens", x, dice.pick(None, 3.0)),
    ),
    _source("dynamic_scaled_int8_quant", lambda dice, x: TokenInt8("tokens", x, dice.chance(0.5))),
    _source("per_token_group_fp8_quant", _groups),
    _source("_quantize", _quantize),
]
