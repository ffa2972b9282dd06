"""Chooses a dense GEMM's tile, and the number of splits of its K.

An 8-bit GEMM's time goes mostly with the bytes that its busiest processor loads, so costs are in
those bytes. The constants are fitted to a sweep of tilings on an H100.
"""

import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import promotion
from qgemm._backends.triton.runtime.launch import INTERPRETED, VERSION
from qgemm._backends.triton.runtime.traits import Traits
from qgemm._core.formats import BLOCK, E4M3, Element, Format
from qgemm._core.problems import is_w8a8
from qgemm._core.sizes import ceil_div

_DRAM_BYTE = 3  # a weight comes from DRAM, at a third of the rate of L2
_FILLED_ROW = 1.6  # more than a real one, where a descriptor fills it with zeros
_RESULT = 17  # finishing and storing one result
_START = 280_000  # of the programs that share a processor
_SECOND_KERNEL = 160_000  # the kernel that sums the splits
_LARGEST_SPLIT_TILE = 64 * 128
MAX_SPLITS = 8
_SCALES_AND_BARRIERS = 1024  # bytes of shared memory in a stage, beside the codes
_MOST_DOUBLED = 64 * 32  # accumulators of a warp that its registers hold twice
ROOMY = 200 * 1024  # bytes of shared memory for two programs with deep pipelines

# How a W8A8 GEMM adds. A "promoted" sum holds a second tile in its registers, as "blocks" do.
Sum = Literal["integer", "fast", "promoted", "blocks"]
# The products that take as long as one byte's load, and the wait in each step, which Triton makes
# longest where it awaits every product at once. Programs that share a processor wait together.
_PACE: dict[Sum, tuple[int, int]] = {
    "fast": (57, 3_800),
    "integer": (57, 11_000),
    "promoted": (44, 16_000),
    "blocks": (44, 16_000),
}


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    step: int = BLOCK  # of K
    swapped: bool = False  # the weights fill the tensor cores' rows, so few tokens waste nothing
    described: bool = False  # tensor descriptors load the codes, where the operands allow it
    clamped: bool = False  # rows past an edge repeat the last one, so that only K needs a mask
    slices: int = 1  # of a step, among which the warps are shared out
    paired: bool = False  # a step is two blocks of scales, and `paired_mainloop` runs it
    registers: int = 0  # the most that a thread may take, if that is limited

    def sizes(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "STEP": self.step}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}

    def is_crowded(self) -> bool:
        """Whether a thread has no registers for a second set of accumulators."""
        return self.rows * self.columns > _MOST_DOUBLED * self.warps

    def constants(
        self, device: Traits, k: int, a: Format, b: Format, promoted: bool = False, splits: int = 1
    ) -> dict[str, Any]:
        """Those of the kernels that run `mainloop`. A `promoted` sum is so after every step."""
        mma, interval = formats.mma_type(a, b, device.fp8), promotion.INTERVAL // self.step
        long = (
            mma is E4M3
            and a.block is b.block is None
            and ceil_div(k, self.step * splits) > interval
        )
        return {
            **self.sizes(),
            "SWAPPED": self.swapped,
            "CLAMPED": self.clamped,
            "RAGGED": k % self.step != 0 and not (self.described or self.clamped),
            "MMA": mma.name,
            "PROMOTE": 1 if promoted else interval if long else 0,
            **({"SLICES": self.slices} if self.slices > 1 else {}),
            **({"PAIRED": True} if self.paired else {}),
            **({"maxnreg": self.registers} if self.registers else {}),
            **({"PACKED": True} if long and not promoted and self.is_crowded() else {}),
            "A": formats.decoder(a, mma),
            "B": formats.decoder(b, mma, device.ptx and not INTERPRETED),
        }


# On Hopper, two programs of the first three share a processor and hide each other's start and end.
_TILINGS = (
    Tiling(16, 64, warps=4, stages=8, swapped=True),
    Tiling(64, 64, warps=4, stages=6),
    Tiling(64, 128, warps=4, stages=4),
    Tiling(128, 128, warps=8, stages=5),
    Tiling(128, 256, warps=8, stages=4),
)
# Small tiles make a step so short that its barrier shows. Promoted sums may not take longer ones.
_LONG_STEPS = (
    Tiling(16, 64, warps=4, stages=5, step=2 * BLOCK, swapped=True),
    Tiling(32, 64, warps=4, stages=4, step=2 * BLOCK, swapped=True),
    Tiling(64, 32, warps=4, stages=4, step=2 * BLOCK),
    Tiling(64, 64, warps=4, stages=3, step=2 * BLOCK),
    Tiling(128, 64, warps=8, stages=4, step=2 * BLOCK),
)
# For devices with descriptors, PTX and room.
_ROOMY_TILINGS: dict[Sum, tuple[Tiling, ...]] = {
    "fast": (*_LONG_STEPS, *_TILINGS[2:]),
    # Integer sums leave room for two of the last on a processor, which beat any one larger tile.
    "integer": (*_LONG_STEPS, *_TILINGS[2:4], Tiling(128, 128, warps=4, stages=3)),
    "promoted": _TILINGS,
    "blocks": (
        *(tiling._replace(paired=True) for tiling in _LONG_STEPS),
        _TILINGS[2],
        _TILINGS[2]._replace(stages=3, registers=168),  # three share a processor
        Tiling(128, 128, warps=8, stages=3, step=2 * BLOCK, paired=True),
    ),
}

# For other pairs of formats.
_FEW_TOKENS = Tiling(16, 64, warps=4, stages=4, swapped=True)
_SOME_TOKENS = Tiling(64, 64, warps=4, stages=4, step=64, swapped=True)
_MANY_TOKENS = Tiling(128, 128, warps=8, stages=4, step=64)
_WIDE = Tiling(128, 256, warps=8, stages=3, step=64)  # for operands that need no decoding
_LEAST_SPLIT = 512  # of K: a shorter one would not pay for the launch that sums them

# Expanding 2:4 weights takes most of the time, and a tile does it once for all its tokens.
_SPARSE_TILINGS = (
    *(Tiling(rows, 64, warps=4, stages=4, swapped=True) for rows in (16, 32, 64)),
    Tiling(128, 64, warps=4, stages=3, swapped=True),
)

# For decoded weights and few tokens, from a sweep on an H100 that ran Ampere's instructions. A warp
# mostly waits for its own arithmetic, so more programs on a processor gain more than more stages.
# The wide tile copies a quarter as many tokens, but has too few warps unless there are many tiles.
_NARROW_SLICES = Tiling(16, 16, warps=4, stages=3, step=4 * BLOCK, swapped=True)
_WIDE_SLICES = Tiling(16, 64, warps=2, stages=3, step=2 * BLOCK, swapped=True)
_SLICED_PROGRAMS = 4  # that a processor has room for
_LEAST_SLICED_SPLIT = 1536  # of K
MOST_SLICED_TOKENS = 32
_NARROW_DOTS = VERSION >= (3, 6)  # of under 16 columns


def candidates(device: Traits, sums: Sum, decoding: bool) -> Iterator[Tiling]:
    """The tilings that fit `device`."""
    described = device.descriptors and not decoding
    narrow = decoding or sums in ("promoted", "blocks")
    tilings: tuple[Tiling, ...] = _TILINGS
    if described and device.ptx and device.shared_memory >= ROOMY:
        tilings = _ROOMY_TILINGS[sums]
    elif not narrow and _fits(_LONG_STEPS[0], device):
        tilings = (_LONG_STEPS[0], *_TILINGS[1:])
    for tiling in tilings:
        if _fits(tiling, device) and (tiling.columns <= BLOCK or not narrow):
            stages = min(tiling.stages, _most_stages(tiling, device))
            yield tiling._replace(stages=stages, described=described)


def _most_stages(tiling: Tiling, device: Traits) -> int:
    stage = (tiling.rows + tiling.columns) * tiling.step + _SCALES_AND_BARRIERS
    return device.shared_memory // stage


def _fits(tiling: Tiling, device: Traits) -> bool:
    results, codes = tiling.rows * tiling.columns, max(tiling.rows, tiling.columns) * tiling.step
    return (
        _most_stages(tiling, device) >= 2
        and 4 * results <= device.shared_memory
        and max(results, codes) <= device.largest_tile
    )


@functools.lru_cache(maxsize=4096)
def choose(device: Traits, m: int, n: int, k: int, sums: Sum, decoding: bool) -> tuple[Tiling, int]:
    """The cheapest tiling of a W8A8 GEMM, and its number of splits."""
    products, wait = _PACE[sums]

    def cost(plan: tuple[Tiling, int]) -> tuple[float, float]:
        tiling, splits = plan
        waves = ceil_div(_tiles(tiling, m, n) * splits, device.processors)
        rounds = ceil_div(waves, _most_stages(tiling, device) // tiling.stages)
        steps, results = ceil_div(k, tiling.step * splits), tiling.rows * tiling.columns
        filled = _FILLED_ROW * max(tiling.rows - m, 0) * tiling.described
        loads = tiling.rows + tiling.columns + filled
        work = waves * steps * tiling.step * max(loads, results / products)
        ending = waves * _RESULT * results + _SECOND_KERNEL * (splits > 1)
        loop = max(work, _DRAM_BYTE * n * k / device.processors)
        return loop + rounds * (_START + steps * wait) + ending, work

    tilings = [t for t in candidates(device, sums, decoding) if t.swapped or 2 * m > t.rows]
    if k > promotion.LONGEST_PACKED:
        tilings = [tiling for tiling in tilings if tiling.columns <= BLOCK]
    # Only small tiles split K, and into two waves at most, which bounds the workspace.
    split = [
        (tiling, splits)
        for tiling in tilings
        for splits in range(2, MAX_SPLITS + 1)
        if tiling.rows * tiling.columns <= _LARGEST_SPLIT_TILE
        and _tiles(tiling, m, n) * splits <= 2 * device.processors
    ]
    return min([(tiling, 1) for tiling in tilings] + split, key=cost)


@functools.cache
def sparse_candidates(device: Traits, a: Format) -> list[Tiling]:
    """The tilings that fit `device`, with steps of as many bytes for any tokens."""
    # The expanded tile may pass through shared memory, where it takes the room of one stage.
    return [
        tiling._replace(
            stages=min(tiling.stages, _most_stages(tiling, device) - 1),
            step=tiling.step // a.dtype.itemsize,
        )
        for tiling in _SPARSE_TILINGS
        if _fits(tiling, device)
    ]


def for_sparse(device: Traits, m: int, n: int, k: int, a: Format) -> tuple[Tiling, int]:
    """The lowest tile that holds all the tokens, or else the highest, and its number of splits."""
    fitting = sparse_candidates(device, a)
    tiling = next((each for each in fitting if each.rows >= m), fitting[-1])
    return tiling, _splits(2 * device.processors, _tiles(tiling, m, n), k * a.dtype.itemsize)


def fill(device: Traits, m: int, n: int, k: int) -> tuple[Tiling, int]:
    """The largest tile that still fills the device, and the splits that a small one needs."""
    fits = _MANY_TOKENS.rows * _MANY_TOKENS.columns <= device.largest_tile
    if fits and m > _SOME_TOKENS.rows and _tiles(_MANY_TOKENS, m, n) >= device.processors:
        return _MANY_TOKENS, 1
    tiling = _FEW_TOKENS if m <= _FEW_TOKENS.rows else _SOME_TOKENS
    # Decoding is slow to wait for, so each processor gets several programs.
    return tiling, _splits(4 * device.processors, _tiles(tiling, m, n), k)


def suits_wide_tiles(device: Traits, m: int, n: int) -> bool:
    area, stage = _WIDE.rows * _WIDE.columns, 2 * _WIDE.step * (_WIDE.rows + _WIDE.columns)
    roomy = area <= device.largest_tile and _WIDE.stages * stage < device.shared_memory
    return roomy and m * n >= 2 * device.processors * area


def within_blocks(tiling: Tiling, a: Format, b: Format) -> Tiling:
    """Float scales multiply a whole step's product, so a step must lie in one block."""
    blocks = (each.block[1] for each in (a, b) if each.block and not formats.folds_scales(each))
    return tiling._replace(step=min((tiling.step, *blocks)))


@functools.cache
def suits_slices(device: Traits, a: Format, b: Format) -> bool:
    mma = formats.mma_type(a, b, device.fp8)
    plain = a.block is None and (a.element is mma or a.element.bits <= 8)
    decoded = b.element.bits <= 8 and mma.bits == 16 and not is_w8a8(a, b)
    # A step must lie in one block, or have one for each slice.
    uneven = b.block is not None and BLOCK < b.block[1] < _NARROW_SLICES.step
    return device.batched_dot and plain and decoded and not uneven


def sliced_rows(device: Traits, tokens: int) -> int:
    """Copying tokens takes much of the time, even where a mask makes them zeros."""
    return 8 if tokens <= 8 and device.ptx and _NARROW_DOTS else 16


@functools.lru_cache(maxsize=4096)
def sliced(device: Traits, rows: int, down: int, n: int, k: int, b: Format) -> tuple[Tiling, int]:
    """For `down` tiles of `rows` tokens each. `k` is 0 if it cannot be split."""

    def programs_and_splits(tiling: Tiling) -> tuple[int, int]:
        tiles = down * ceil_div(n, tiling.columns)
        splits = _splits(room, tiles, k, _LEAST_SLICED_SPLIT)
        return tiles * splits, splits

    room = _SLICED_PROGRAMS * device.processors
    length = BLOCK if b.block is None or formats.folds_scales(b) else min(b.block[1], BLOCK)
    # Each slice has accumulators of its own, which short ones leave the wide tile no room for.
    wide = length == BLOCK and programs_and_splits(_WIDE_SLICES)[0] >= 0.75 * room
    tiling = _WIDE_SLICES if wide else _NARROW_SLICES
    return tiling._replace(rows=rows, slices=tiling.step // length), programs_and_splits(tiling)[1]


def for_mixed(
    device: Traits, m: int, n: int, k: int, a: Format, b: Format, mma: Element, decoded: bool
) -> tuple[Tiling, int]:
    """For any pair of formats, which may be those of operands that were `decoded` beforehand."""
    if m <= MOST_SLICED_TOKENS and suits_slices(device, a, b):
        rows = sliced_rows(device, m)
        return sliced(device, rows, ceil_div(m, rows), n, k, b)
    tiling, splits = fill(device, m, n, k)
    alike = a.element is b.element and a.block is None and b.block is None
    if decoded and alike and suits_wide_tiles(device, m, n):
        tiling = _WIDE
    return _fitted(tiling, device, a, b, mma), splits


@functools.cache
def _fitted(tiling: Tiling, device: Traits, a: Format, b: Format, mma: Element) -> Tiling:
    """With as many stages as fit beside the decoded tiles, which may pass through shared memory."""
    if mma.bits == 8:
        # FP8 sums hold two tiles. Halved, two programs share a processor and take turns.
        tiling = tiling._replace(rows=min(tiling.rows, 64), warps=4, step=BLOCK)
    tiling = within_blocks(tiling, a, b)
    stage, room = _SCALES_AND_BARRIERS, device.shared_memory
    for format, rows in ((a, tiling.rows), (b, tiling.columns)):
        size = rows * tiling.step * format.dtype.itemsize
        stage += size
        if mma.bits > 8 and format.element is not mma:
            room -= 2 * size  # codes widen to 16 bits, and float16 splits in two
    return tiling._replace(
        stages=max(min(room // stage, tiling.stages), 1),
        # Hopper takes only its left operand from registers, which is where decoding leaves one.
        swapped=tiling.swapped or b.element.bits <= 8 < a.element.bits,
        clamped=True,
    )


def _splits(room: int, tiles: int, k: int, least: int = _LEAST_SPLIT) -> int:
    """As many as leave `room` programs at most, each with at `least` that much of K."""
    return max(min(room // tiles, k // least, MAX_SPLITS), 1)


def _tiles(tiling: Tiling, m: int, n: int) -> int:
    return ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
