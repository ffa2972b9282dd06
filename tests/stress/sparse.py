"""GEMMs with 2:4 weights, and their compression."""

from tests.stress import plans
from tests.stress.dense import MOST
from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.support.operands import BF16, E4M3, E5M2, FP16, INT8
from tests.support.sparse_cases import Compression, Sparse, SparseLinear

_NATIVE_PAIRS = [(dtype, dtype) for dtype in (E4M3, E4M3, INT8, INT8, BF16, FP16)]
_MULTIPLES = (1, 1, 4)


def gemm(dice):
    a, b = dice.pick(*_NATIVE_PAIRS, *([] if dice.native else [(E5M2, E4M3), (E4M3, E5M2)]))
    scales = dice.pick("token", "tensor"), dice.pick("channel", "tensor")
    case = Sparse("sparse", a, b, *scales, dice.pick(*FLOATS), dice.pick(None, *FLOATS))
    if not plans.is_wanted(dice):
        least = (1, 1, 1) if dice.native else None
        return dice.trial(case, dice.shape(MOST, ELEMENTS // 2, _MULTIPLES, least))
    pick = plans.Pick(dice, a, b, case.out, sparse=True)
    return pick.forced(dice.trial(case, pick.shape(_MULTIPLES, (1, 1, 1), ELEMENTS // 2)))


def linear(dice):
    case = SparseLinear(
        "sparse", dice.pick(E4M3, INT8), x=dice.pick(*FLOATS), bias=dice.chance(0.5)
    )
    return dice.trial(case, dice.shape(MOST, ELEMENTS // 2, _MULTIPLES))


def compression(dice):
    case = Compression("compression", dice.pick(E4M3, E5M2, INT8, BF16, FP16))
    return dice.trial(case, dice.shape((300, 1, 1200), ELEMENTS // 2, _MULTIPLES))


SOURCES = [
    Source("cutlass_scaled_sparse_mm", gemm, 80, 3, 3),
    Source("_sparse_linear", linear, 20, 1, 1),
    Source("cutlass_sparse_compress", compression, triton=5),  # it compiles nothing
]
