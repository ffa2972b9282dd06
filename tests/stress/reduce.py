"""`addmm` and `reduce`."""

from dataclasses import dataclass
from functools import partial

import torch

from tests.stress.dice import FLOATS, Source
from tests.support.addmm_cases import Addmm
from tests.support.cases import OPS
from tests.support.operands import E4M3, E5M2
from tests.support.reduce_cases import FNUZ, Reduce


@dataclass(frozen=True)
class ReduceOp(Reduce):
    """Through the public op, which `qgemm.reduce` passes by."""

    def call(self, **arguments):
        results = OPS.reduce(**arguments, dim=self.dim, y_dtype=self.y, y_has_mx=self.y_mx)
        return results[: 1 + self.y_mx]


def addmm(dice, writes):
    dtype = dice.pick(*FLOATS, E4M3, E5M2)
    of_fp8 = () if dtype in FLOATS else (dice.pick(E4M3, E5M2), dice.pick(*FLOATS, E4M3, E5M2))
    described = torch.cuda.get_device_capability()[0] >= 9 if torch.cuda.is_available() else True
    case = Addmm(
        "addmm",
        dtype,
        dice.pick("rr", "rc", "cr", "cc"),
        dice.pick("n", "1n", "mn", "m1", "11", ""),
        dice.pick(0, 1, 0.5),
        dice.pick(1, -2.0),
        writes,
        dice.pick(None, None, "pointers", "descriptors" if described else None),
        *of_fp8,
    )
    return dice.trial(case, dice.shape((600, 600, 1500)))


def reduce(dice, kind):
    dim, flex = dice.pick(0, 1, 2), kind is Reduce and dice.chance(0.3)
    x_mx, y_mx = dim != 2 and dice.chance(0.25), not flex and dice.chance(0.25)
    axes = (None, None, "mnk", "mk", "mn", "nk", "k")
    case = kind(
        "reduce",
        dim,
        dice.pick(E4M3, E5M2, FNUZ, *([] if x_mx else FLOATS)),
        dice.pick(E4M3, E5M2, FNUZ, *([] if y_mx else FLOATS)),
        *(dice.pick(*axes), dice.pick(*axes), x_mx, y_mx, flex),
        batches=dice.pick(1, 12),
        writes=dice.pick((), ("y",)) if kind is Reduce else (),
    )
    return dice.trial(case, dice.shape(dice.pick((60, 600, 9), (6, 24, 3000), (50, 100, 70))))


SOURCES = [
    Source("addmm", partial(addmm, writes=()), 0, 3, 3),
    Source("_addmm_out", partial(addmm, writes=("out",)), 0, 3, 3),
    Source("reduce", partial(reduce, kind=ReduceOp)),
    Source("_reduce_out", partial(reduce, kind=Reduce), 0, 4, 4),
]
