"""Cuts groups of rows into tiles, on the device.

A schedule is an int32 table. Each of its slots holds a tile's group, its first row and the row
before which its group ends. The host knows only a bound on the number of tiles, so the slots that
are left over hold empty ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.sizes import ceil_div

SLOT = tl.constexpr(3)  # the entries of a slot
_TURNS = 32  # the most tiles of one group that one program writes


class Schedule(NamedTuple):
    table: Tensor
    rows: int  # of a tile


def tile_rows(m: int, count: int) -> int:
    """The height of a tile that nearly every group fits if `m` rows fall at random on `count`."""
    for rows, mean in ((16, 8), (32, 20), (64, 48)):
        if m <= mean * count:
            return rows
    return 128


def empty_schedule(slots: int, rows: int, device: torch.device) -> Schedule:
    return Schedule(torch.empty((slots, SLOT.value), dtype=torch.int32, device=device), rows)


def from_ends(ends: Tensor, m: int, rows: int, rest: bool) -> Schedule:
    """Groups that follow each other. With `rest`, the rows after them are a last group, -1."""
    return _schedule(ends, (None, 0, 0, 0), m, rows, len(ends) + rest)


def from_problems(starts: Tensor, problem_sizes: Tensor, n: int, m: int, rows: int) -> Schedule:
    """Groups as vLLM describes them. Tiles of groups that overlap may find no slot."""
    return _schedule(starts, (problem_sizes, *problem_sizes.stride(), n), m, rows, len(starts))


def _schedule(
    offsets: Tensor, problems: tuple[object, ...], m: int, rows: int, groups: int
) -> Schedule:
    slots = (m + min(groups, m) * (rows - 1)) // rows
    schedule = empty_schedule(slots, rows, offsets.device)
    programs = ceil_div(m, rows * _TURNS)
    launch(
        list_tiles,
        programs,
        *(schedule.table, slots, offsets, offsets.stride(0), *problems),
        *(m, rows, len(offsets), groups, programs),
        GROUPS=64 if groups <= 64 else 512,
    )
    return schedule


@triton.jit
def write_slots(
    table: tl.tensor,
    slots: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    mask: tl.tensor,
) -> None:
    entries = table + slots.to(tl.int64) * SLOT
    tl.store(entries, group, mask=mask)
    tl.store(entries + 1, first, mask=mask)
    tl.store(entries + 2, end, mask=mask)


@triton.jit
def read_slot(table: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, ...]:
    entries = table + slot.to(tl.int64) * SLOT
    return tl.load(entries), tl.load(entries + 1), tl.load(entries + 2)


@triton.jit
def _clamp(x: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), highest).to(tl.int32)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit(
    do_not_specialize=[
        *("slots", "offsets", "offsets_stride", "problems_down", "problems_right", "n", "m"),
        *("rows", "count", "groups", "programs", "first_program"),
    ],
    do_not_specialize_on_alignment=["problems"],
)
def list_tiles(
    table: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    problems: tl.tensor,
    problems_down: tl.tensor,
    problems_right: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    programs: tl.tensor,
    first_program: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """Every program counts every group's tiles, and they take turns at writing them."""
    program = first_program + tl.program_id(0)
    used = tl.zeros((), tl.int64)
    reached = tl.zeros((), tl.int32)
    for base in range(0, groups, GROUPS):
        group = base + tl.arange(0, GROUPS)
        given = group < count
        own = offsets + group.to(tl.int64) * offsets_stride
        offset = _clamp(tl.load(own, mask=given, other=0), m)
        if problems is None:
            before = tl.load(own - offsets_stride, mask=(group > 0) & (group <= count), other=0)
            start = tl.associative_scan(tl.maximum(_clamp(before, m), reached), 0, _larger)
            end = tl.maximum(start, tl.where(given, offset, m))
            reached = tl.max(start)
        else:
            sizes = problems + group.to(tl.int64) * problems_down
            size = tl.load(sizes, mask=given, other=0).to(tl.int64) - n
            size += tl.load(sizes + problems_right, mask=given, other=0)
            start = offset
            end = start + _clamp(size, m - start)
        tiles = tl.where(group < groups, tl.cdiv(end - start, rows), 0)
        first_slot = used + tl.cumsum(tiles.to(tl.int64), 0) - tiles
        used += tl.sum(tiles.to(tl.int64))
        for tile in range(program, tl.max(tiles), programs):
            slot = first_slot + tile
            wanted = (tile < tiles) & (slot < slots)
            write_slots(table, slot, tl.where(given, group, -1), start + tile * rows, end, wanted)

    for first in range(_clamp(used, slots) + program * GROUPS, slots, programs * GROUPS):
        spare = first + tl.arange(0, GROUPS)
        write_slots(table, spare, 0, 0, 0, spare < slots)
