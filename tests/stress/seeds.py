"""What each seed stands for. That depends on neither the machine nor the options of a run."""

import random
from typing import NamedTuple

from qgemm._backends import NAMES as BACKENDS
from tests.stress import (
    dense,
    formats,
    fused,
    grouped,
    moe,
    ptr_array,
    quantizers,
    queries,
    reduce,
    sparse,
    training,
)
from tests.stress.dice import Dice, Source

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.SOURCES
    for module in (
        *(dense, quantizers, fused, grouped, ptr_array, moe),
        *(sparse, formats, reduce, training, queries),
    )
}
ERA = 1_000_000  # seeds, over which a lane of Triton's keeps its form


class Lane(NamedTuple):
    family: str
    backend: str
    source: Source

    def __str__(self):
        return f"{self.source.op} on {self.backend}"


LANES = [
    Lane(family, backend, source)
    for family, sources in FAMILIES.items()
    for source in sources
    for backend in BACKENDS
    for _ in range(getattr(source, backend))
]
random.Random(0).shuffle(LANES)


def lane_of(seed):
    return LANES[seed % len(LANES)]


def trial_of(seed):
    lane = lane_of(seed)
    return lane.source.draw(Dice(seed, lane.backend, f"{seed // ERA} {seed % len(LANES)}"))


def select(first, count, families, backends):
    """The first `count` seeds from `first` on that are of these families and backends."""
    starts = [
        seed
        for seed in range(first, first + len(LANES))
        if lane_of(seed).family in families and lane_of(seed).backend in backends
    ]
    places = (divmod(index, len(starts)) for index in range(count if starts else 0))
    return [cycle * len(LANES) + starts[place] for cycle, place in places]
