"""What the ptr-array kernel runs: lists, groups with strides of their own, and forced groups."""

from dataclasses import dataclass
from functools import partial

import torch

import qgemm
from tests.stress import grouped
from tests.stress.dense import PAIRS
from tests.stress.dice import ELEMENTS, FLOATS, Source
from tests.support import oracles
from tests.support.cases import OPS, Case, Gemm
from tests.support.expert_cases import Grouped, Problems
from tests.support.foreach_cases import Foreach
from tests.support.operands import E4M3, INT8, is_poisoned, poisoned


@dataclass(frozen=True)
class Strided(Case):
    """Each group has room for twice the shape's M rows, and a last, empty one follows them."""

    out: torch.dtype
    groups: tuple[tuple[int, int, int, int], ...]  # its rows, and the strides of a, b and out

    tokens = "a_tensors"
    writes = ("out_tensors",)

    def arguments(self, m, n, k, draw):
        groups = torch.tensor([*self.groups, (0, k, k, n)])
        count = len(groups)
        return {
            "out_tensors": poisoned(2 * m * count, n, dtype=self.out),
            "a_tensors": draw.codes(2 * m * count, k, E4M3),
            "b_tensors": draw.codes(count * n, k, E4M3).view(count, n, k),
            "a_scales": draw.scales(2 * m * count, 1),
            "b_scales": draw.scales(count, n),
            "expert_offsets": 2 * m * torch.arange(count),
            "problem_sizes": torch.tensor([(rows, n, k) for rows in groups[:, 0]]).int(),
            **{f"{name}_strides": groups[:, i].clone() for i, name in enumerate("abc", 1)},
        }

    def call(self, **arguments):
        OPS.cutlass_moe_mm(**arguments)
        return (arguments["out_tensors"],)

    def check(self, arguments, results):
        out, (_, n, k) = results[0].clone(), arguments["b_tensors"].shape
        for index, (m, of_a, of_b, of_out) in enumerate(self.groups):
            start = int(arguments["expert_offsets"][index])
            a = arguments["a_tensors"].as_strided((m, k), (of_a, 1), start * k)
            b = arguments["b_tensors"].as_strided((k, n), (1, of_b), index * n * k)
            scales = arguments["a_scales"][start : start + m], arguments["b_scales"][index, None]
            rows = out.as_strided((m, n), (of_out, 1), start * n)
            oracles.assert_rounded_once(rows, *oracles.gemm(a, b, *scales))
            rows.copy_(poisoned(m, n, dtype=self.out))
        assert is_poisoned(out)


def _gemm(dice, usual):
    a, b = usual if dice.chance(0.9) else dice.pick(*PAIRS)
    scales = "block" if a != INT8 and dice.chance(0.05) else dice.pick("token", "tensor")
    floats = dice.pick(*FLOATS), dice.pick(None, *FLOATS)
    return Gemm("", a, b, scales, dice.pick("channel", "tensor"), *floats)


def foreach(dice, allocates):
    """The ptr-array kernel picks its tile by the tokens, so a list's are all few, some or many."""
    count = dice.pick(1, 2, 3, 5, 9, 40) if dice.native else 2
    usual, most = dice.pick(*PAIRS), (dice.pick(16, 70, 500), 500, 2500)
    problems = [(_gemm(dice, usual), dice.shape(most, 2 * ELEMENTS // count)) for _ in range(count)]
    (first, shape), *others = problems
    return dice.trial(Foreach("foreach", first, tuple(others), allocates), shape)


def _forced(trial):
    return trial._replace(plan="forced onto CUTLASS", pin=partial(qgemm.backend, "cutlass"))


def strided(dice):
    count = dice.pick(1, 2, 3, 5)
    m, n, k = shape = dice.shape((300, 400, 1500), ELEMENTS // count, (1, 1, 16), (1, 1, 16))

    def stride(length):
        return length + min(length, dice.own.choice((0, 0, 16, 16, 48, 8, 1)))

    groups = [(dice.own.randint(0, m), stride(k), stride(k), stride(n)) for _ in range(count)]
    case = Strided("strided", dice.pick(*FLOATS), tuple(groups))
    whole = {name: ["dense"] for name in ("out_tensors", "a_tensors", "b_tensors")}
    trial = dice.trial(case, shape, whole)
    return _forced(trial) if dice.native and dice.chance(0.3) else trial


def forced(dice, kind):
    return _forced(grouped.gemm(dice, kind))


SOURCES = [
    Source("cutlass_moe_mm", strided, 20, 1, 1),
    Source("cutlass_moe_mm", partial(forced, kind=Problems), 10, 0, 0),
    Source("_grouped_mm_out", partial(forced, kind=Grouped), 20, 0, 0),
    Source("_foreach_scaled_mm", partial(foreach, allocates=True), 10, 1, 1),
    Source("_foreach_scaled_mm_out", partial(foreach, allocates=False), 30, 1, 1),
]
