"""Chooses a dense product's tile, and into how many splits its K is split.

A product's time goes mostly with the bytes that its busiest processor loads, so costs are in those
bytes. The constants are estimates for an H100, from its bandwidths and its launch time.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._backends.triton.runtime.traits import Traits

_DRAM_BYTE = 3  # a weight comes from DRAM, at a third of the rate of L2
_RESULT = 6  # finishing and storing one result
_SECOND_KERNEL = 160_000  # launching the kernel that sums the splits
MAX_SPLITS = 8
_SCALES_AND_BARRIERS = 1024  # bytes of shared memory in a stage, beside the codes


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    step: int = BLOCK  # of K
    swapped: bool = False  # the weights fill the tensor cores' rows, so few tokens waste nothing
    described: bool = False  # tensor descriptors load the codes, where the operands allow it


# On Hopper, two programs of the first three share a processor and hide each other's start and end.
_TILINGS = (
    Tiling(16, 64, warps=4, stages=8, swapped=True),
    Tiling(64, 64, warps=4, stages=6),
    Tiling(64, 128, warps=4, stages=4, described=True),
    Tiling(128, 128, warps=8, stages=5, described=True),
    Tiling(128, 256, warps=8, stages=4, described=True),
)
# Few rows make a step so short that its barrier shows. Only unpromoted sums may take longer ones.
_LONG_STEPS = _TILINGS[0]._replace(stages=5, step=2 * BLOCK)


def candidates(device: Traits, promoted: bool, decoding: bool) -> Iterator[Tiling]:
    """The tilings that fit `device`. A `promoted` sum, or a block-scaled one, holds two tiles."""
    for tiling in _TILINGS:
        if tiling.swapped and not (promoted or decoding) and _fits(_LONG_STEPS, device):
            tiling = _LONG_STEPS
        if _fits(tiling, device) and (tiling.columns <= BLOCK or not (promoted or decoding)):
            yield tiling._replace(
                stages=min(tiling.stages, _most_stages(tiling, device)),
                described=tiling.described and device.descriptors and not decoding,
            )


def _most_stages(tiling: Tiling, device: Traits) -> int:
    stage = (tiling.rows + tiling.columns) * tiling.step + _SCALES_AND_BARRIERS
    return device.shared_memory // stage


def _fits(tiling: Tiling, device: Traits) -> bool:
    results, codes = tiling.rows * tiling.columns, tiling.columns * tiling.step
    return (
        _most_stages(tiling, device) >= 2
        and 4 * results <= device.shared_memory
        and max(results, codes) <= device.largest_tile
    )


@functools.lru_cache(maxsize=4096)
def choose(
    device: Traits, m: int, n: int, k: int, promoted: bool, decoding: bool
) -> tuple[Tiling, int]:
    """The cheapest tiling, and its number of splits."""

    def cost(plan: tuple[Tiling, int]) -> tuple[int, int]:
        tiling, splits = plan
        waves = ceil_div(_tiles(tiling, m, n) * splits, device.processors)
        length = min(k, ceil_div(k, tiling.step * splits) * tiling.step)
        loads = waves * (tiling.rows + tiling.columns) * length
        ending = waves * _RESULT * tiling.rows * tiling.columns + _SECOND_KERNEL * (splits > 1)
        return max(loads, _DRAM_BYTE * n * k // device.processors) + ending, loads

    tilings = [t for t in candidates(device, promoted, decoding) if t.swapped or 2 * m > t.rows]
    # Only small tiles split, and into two waves at most, which bounds the workspace.
    split = [
        (tiling, splits)
        for tiling in tilings
        for splits in range(2, MAX_SPLITS + 1)
        if tiling.rows <= 64 and _tiles(tiling, m, n) * splits <= 2 * device.processors
    ]
    return min([(tiling, 1) for tiling in tilings] + split, key=cost)


def _tiles(tiling: Tiling, m: int, n: int) -> int:
    return ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
