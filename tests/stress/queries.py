"""The ops that say whether a card is served."""

from dataclasses import dataclass
from functools import partial

import torch

from tests.stress.dice import Source
from tests.support.cases import OPS, Case
from tests.support.every_op import QUERIES

_AMPERE = 80


@dataclass(frozen=True)
class Query(Case):
    capability: int

    writes = ()

    def arguments(self, m, n, k, draw):
        return {}

    def call(self):
        return (torch.tensor(getattr(OPS, self.name)(self.capability)),)

    def check(self, arguments, results):
        assert results[0].item() is (self.capability >= _AMPERE)


def query(dice, op):
    return dice.trial(Query(op, dice.own.randint(50, 130)), (0, 0, 0))


SOURCES = [Source(op, partial(query, op=op), 0, 0, 1) for op in QUERIES]
