"""`matmul`, mixed-input `linear`, `quantize` and `quantize_dual`, in every format."""

from functools import partial

from qgemm._core.formats import FORMATS, SCHEMES
from tests.stress import plans
from tests.stress.dense import activation
from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.support.every_op import DecodedGemm, NewMatmul, WeightOnlyLinear
from tests.support.format_cases import BOTH, KINDS, PLAIN, Matmul, Quantizer
from tests.support.format_oracles import MX
from tests.support.mixed_cases import PACKED, MixedInputLinear, PackedLinear, packed_layouts
from tests.support.operands import BF16, FP16

_LONG_ROW = 129  # a shorter whole row could pass for a group, and want another decoder
_DUAL = [name for name, f in FORMATS.items() if not (f.global_scale or (f.groups and f.block))]
_MANY_TOKENS = (1024, 2048)  # M and N, from which Hopper decodes the weights in a pass of its own


def _case(dice, kind, tokens, weights):
    accumulate = kind is Matmul and dice.chance(0.5)
    return kind("matmul", dice.pick(*tokens), dice.pick(*weights), dice.pick(*FLOATS), accumulate)


def matmul(dice, kind):
    if not dice.native:
        return dice.trial(_case(dice, kind, KINDS, KINDS), dice.shape((600, 600, 2500)))
    case = _case(dice, kind, ["bf16", *PLAIN, *MX], MX)
    return dice.trial(case, dice.shape((400, 600, 5000), least=(1, 1, 1)))


def weight_only(dice):
    """Hopper takes these weights as they are stored."""
    scheme = dice.pick(*(name for name in MX if name in SCHEMES))
    return dice.trial(WeightOnlyLinear("linear", b=scheme), dice.shape((400, 600, 2500)))


def decoded_gemm(dice):
    return dice.trial(DecodedGemm("decoded", b=dice.pick(*MX)), dice.shape((400, 600, 2500)))


def many_tokens(dice):
    m, n = (size + dice.own.randrange(40) for size in _MANY_TOKENS)
    return dice.trial(_case(dice, Matmul, ["bf16", *MX], MX), (m, n, dice.size(80)))


def quantizer(dice, dual):
    """`quantize_dual` calls `quantize` twice for groups and global scales."""
    format = dice.pick(*(_DUAL if dual else FORMATS))
    groups = [] if dual else [(1, group) for group in FORMATS[format].groups]
    case = Quantizer(
        "quantizer",
        format,
        BOTH if dual else (dice.pick(*BOTH),),
        dice.pick(*FORMATS[format].blocks or [None, *groups]),
        dice.pick("up", "floor") if FORMATS[format].is_mx else "up",
        dice.pick(*FLOATS),
    )
    # HiFloat8's oracle measures each value against every code.
    elements = ELEMENTS // (20 if format == "hifloat8" else 2)
    return dice.trial(case, dice.shape((600, 1, 1200), elements))


def mixed_input(dice, kind):
    weights, activations = dice.pick(*PACKED)
    options = {"x": dice.pick(BF16, FP16), "scales": dice.pick(*FLOATS), "bias": dice.chance(0.5)}
    case = kind("mixed_input", weights, activations, **options, activation=activation(dice))
    layouts = packed_layouts("weight") if kind is PackedLinear else None
    if not plans.is_wanted(dice):
        return dice.trial(case, dice.shape((700, 600, 3000), least=(1, 1, 1)), layouts)
    pick = plans.pick_mixed(dice, case, _LONG_ROW)
    shape = pick.shape((1, 1, 1), (1, 1, _LONG_ROW if weights.endswith("_row") else 1))
    return pick.forced(dice.trial(case, shape, layouts))


SOURCES = [
    Source("_prepacked_linear", partial(mixed_input, kind=PackedLinear), 100, 1, 4),
    Source("_scheme_linear", partial(mixed_input, kind=MixedInputLinear), 0, 4, 4),
    Source("_matmul", partial(matmul, kind=NewMatmul), 25, 4, 4),
    Source("_matmul_out", partial(matmul, kind=Matmul), 35, 4, 4),
    Source("_matmul_out", many_tokens, 1, 0, 0),
    Source("_scheme_linear", weight_only, 10, 2, 2),
    Source("_decoded_gemm", decoded_gemm, 0, 1, 2),
    Source("_quantize", partial(quantizer, dual=False), 0, 5, 5),
    Source("_quantize_dual", partial(quantizer, dual=True), 0, 6, 6),
]
