"""The tiles that `addmm` may take on a device, and the heuristic that picks one."""

import functools
import math
from typing import NamedTuple

from qgemm._backends.triton.runtime.traits import Traits
from qgemm._core.sizes import ceil_div


class Tiling(NamedTuple):
    rows: int
    columns: int
    step: int  # of K
    warps: int
    stages: int  # in the tables, the most that are of use
    # An estimate of a processor's rate, relative to the best. Only a search takes a tile of 0.
    speed: float = 0.0

    @property
    def stored_columns(self) -> int:
        """A descriptor stores a high tile in parts, which leaves room for one more stage."""
        return min(self.columns, 64) if self.rows >= 128 else self.columns


_BY_DESCRIPTORS = (
    Tiling(128, 256, 64, warps=8, stages=4, speed=1.0),
    Tiling(128, 128, 64, warps=8, stages=5, speed=0.88),
    Tiling(64, 128, 128, warps=4, stages=4, speed=0.63),
    Tiling(64, 128, 64, warps=4, stages=6, speed=0.6),
    Tiling(64, 64, 128, warps=4, stages=4, speed=0.4),
    Tiling(64, 32, 128, warps=4, stages=6, speed=0.25),
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=4, stages=5),
    Tiling(128, 128, 128, warps=8, stages=3),
)
# A step's sum of FP8 leaves the tensor cores, so a tile needs its registers twice.
_FP8 = (
    Tiling(128, 128, 128, warps=8, stages=4, speed=1.0),
    Tiling(64, 128, 128, warps=4, stages=4, speed=0.7),
    Tiling(64, 64, 128, warps=4, stages=4, speed=0.45),
    Tiling(32, 32, 64, warps=4, stages=3, speed=0.1),
)
_BY_POINTERS = {
    1: _FP8,
    2: (
        Tiling(128, 128, 32, warps=8, stages=4, speed=1.0),
        Tiling(64, 64, 64, warps=4, stages=4, speed=0.6),
        Tiling(16, 64, 128, warps=4, stages=4, speed=0.2),
        Tiling(128, 256, 32, warps=8, stages=3),
        Tiling(128, 128, 32, warps=4, stages=4),
        Tiling(128, 128, 64, warps=8, stages=3),
        Tiling(64, 128, 32, warps=4, stages=4),
    ),
    4: (
        Tiling(128, 64, 16, warps=4, stages=3, speed=1.0),
        Tiling(32, 32, 32, warps=4, stages=3, speed=0.4),
        Tiling(128, 128, 16, warps=8, stages=3),
        Tiling(64, 64, 32, warps=4, stages=3),
    ),
}
_BARRIER_BYTES = 2048  # and the rest that the compiler keeps in shared memory
_SECOND_LAUNCH = 128 * 256 * 400  # products that a processor makes in 5 microseconds, on an H100


@functools.cache
def candidates(
    device: Traits,
    itemsize: int,
    descriptors: bool,
    bias_bytes: int,
    out_bytes: int = 2,
    decoded: bool = False,
) -> tuple[Tiling, ...]:
    """The tiles that fit the device, each with as many stages as there is room for.

    The bias passes through `bias_bytes` of shared memory for each element of the result. FP8
    that is `decoded` passes through it once more, in 16 bits.
    """
    fitted = []
    for tiling in _BY_DESCRIPTORS if descriptors and itemsize == 2 else _BY_POINTERS[itemsize]:
        room = device.shared_memory - _BARRIER_BYTES
        if descriptors:
            # The result and the bias need their room while the next tile's loads go on.
            # A low tile may leave tensor memory through the bias's room, in float32.
            staged = 4 if device.tensor_memory and tiling.rows < 128 else bias_bytes
            room -= tiling.rows * tiling.stored_columns * (out_bytes + staged)
        stage = (tiling.rows + tiling.columns) * tiling.step * itemsize
        stages = min(tiling.stages, room // stage - 2 * decoded)
        if stages >= 2 and tiling.rows * tiling.columns <= device.largest_tile:
            # Two stages hide too little of a load's latency.
            speed = tiling.speed if stages > 2 else tiling.speed / 2
            fitted.append(tiling._replace(stages=stages, speed=speed))
    return tuple(dict.fromkeys(fitted))


def _time(tiling: Tiling, m: int, n: int, processors: int) -> float:
    """For each term of K, in results of the fastest tile."""
    waves = ceil_div(ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns), processors)
    return waves * tiling.rows * tiling.columns / tiling.speed if tiling.speed else math.inf


@functools.lru_cache(maxsize=4096)
def likely_best(tilings: tuple[Tiling, ...], m: int, n: int, processors: int) -> Tiling:
    """The one whose waves of tiles should end first."""
    return min(tilings, key=lambda tiling: _time(tiling, m, n, processors))


@functools.lru_cache(maxsize=4096)
def first_rows(tilings: tuple[Tiling, ...], m: int, n: int, k: int, processors: int) -> int:
    """`m`, or the rows that fill whole waves, if the rest end sooner in a launch of small tiles."""

    def time(rows: int) -> float:
        return k * min(_time(tiling, rows, n, processors) for tiling in tilings)

    fastest = max(tilings, key=lambda tiling: tiling.speed)
    across = ceil_div(n, fastest.columns)
    waves = m // fastest.rows * across // processors
    cut = waves * processors // across * fastest.rows
    return cut if time(cut) + time(m - cut) + _SECOND_LAUNCH < time(m) else m
