"""Picks a kernel of the native catalogue, a shape around its tile, and one of its schedules."""

import contextlib
import functools
import operator
import re

import torch

from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, CODES, _plan
from tests.kernels.hopper.test_sparse import CODES as SPARSE_CODES
from tests.stress.dice import ELEMENTS
from tests.support.mixed_cases import packed_format
from tests.support.operands import E4M3

_OPERANDS = {pair: name for name, pair in CODES.items()}
_OPERANDS |= {(dtype, dtype): name for name, dtype in SPARSE_CODES.items()}
_PINNED_SHARE = 0.85  # the planner chooses for the rest
_LONG_SHARE = 0.04
_STEP = 128  # of K

ran = set()  # the names of the kernels that this process has launched under a pin


def kernel_names():
    return [f"#{index}" for index in range(len(CATALOGUE))]


@functools.cache
def _device():
    return _plan.Device(tuning.device_clusters())


def _candidates(shape, a, b, out, options, index=tuning.ANY):
    operands = getattr(_plan.Operands, _OPERANDS[a, b])
    output = getattr(_plan.Float, str(out).removeprefix("torch."))
    problem = _plan.Problem(*shape, operands, output, **dict(options))
    return _plan.candidates(problem, _device(), _plan.Pin(index))


@functools.cache
def _serving(*kind):
    return sorted({plan.kernel for plan in _candidates((1, 1, 1), *kind)})


def is_wanted(dice):
    return dice.native and dice.chance(_PINNED_SHARE)


class Pick:
    """A kernel for these dtypes and these options of `_plan.Problem`."""

    def __init__(self, dice, a, b, out, **options):
        self.dice, self.kind = dice, (a, b, out, tuple(options.items()))
        self.groups = options.get("groups", 1)
        self.index = dice.pick(*_serving(*self.kind))
        self.tile, self.cutlass = CATALOGUE[self.index].tile, CATALOGUE[self.index].cutlass

    def shape(self, multiples, least, elements=ELEMENTS):
        """Of a few tiles, or of many steps of K, or so long that each CTA has several tiles."""
        dice, sides = self.dice, (self.tile.tokens, self.tile.channels)
        if dice.chance(_LONG_SHARE):
            small, more, axis = (24, 24, 48), [0, 0, 0], dice.pick(0, 1)
            more[axis] = sides[axis] * (dice.own.randint(133, 200) // (self.groups if axis else 1))
        elif dice.chance(0.3):
            small, more = (*sides, 300), (0, 0, _STEP * dice.own.randint(1, 12))
        else:
            small = (max(4 * sides[0], 100), max(4 * sides[1], 300), 1200)
            more = (*(side * dice.pick(0, 0, 1, 1, 2) for side in sides), 0)
        return tuple(map(operator.add, dice.shape(small, elements // 2, multiples, least), more))

    def forced(self, trial):
        plan = self.dice.pick(*_candidates(trial.shape, *self.kind, self.index))
        return trial._replace(plan=f"{plan} {plan.pin}", pin=functools.partial(_pinned, plan.pin))


@contextlib.contextmanager
def _pinned(fields):
    torch.ops.qgemm_hopper.start_trace()
    try:
        with tuning.pinned(fields):
            yield
    finally:
        ran.update(re.findall(r"#\d+", torch.ops.qgemm_hopper.stop_trace()))


def pick_mixed(dice, case, k, **options):
    """A mixed-input kernel for the prepacked weights of `case`."""
    element, group, fp8_tokens = packed_format(case, k).prepacked
    tokens, decoder = E4M3 if fp8_tokens else case.x, _plan.decoder_for(element, fp8_tokens, group)
    return Pick(dice, tokens, tokens, case.x, plain_epilogue=False, decoder=decoder, **options)
