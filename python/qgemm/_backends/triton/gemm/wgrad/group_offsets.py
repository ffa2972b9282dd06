"""Finds, on the device, where groups of tokens start and which padded blocks each one has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.gemm.schedule import SLOT, write_slots
from qgemm._backends.triton.runtime.launch import launch

_AT_ONCE = tl.constexpr(256)


def group_offsets(ends: Tensor, tokens: int) -> Tensor:
    """int32 [G + 1]: 0, then each end, clamped between the one before it and `tokens`."""
    return _find(ends, tokens, None, 1)


def block_table(ends: Tensor, tokens: int, length: int) -> tuple[Tensor, Tensor]:
    """The offsets, and each block of `length`: its group, first token and group's end."""
    table = ends.new_empty((tokens // length + len(ends), SLOT.value), dtype=torch.int32)
    return _find(ends, tokens, table, length), table


def _find(ends: Tensor, tokens: int, table: Tensor | None, length: int) -> Tensor:
    offsets = ends.new_empty(len(ends) + 1, dtype=torch.int32)
    launch(find_offsets, len(ends), offsets, table, ends, ends.stride(0), len(ends), tokens, length)
    return offsets


@triton.jit
def blocks_of(offsets: tl.tensor, group: tl.tensor, LENGTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A group's first block, and the one after its last."""
    start, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    first = start // LENGTH + group
    return first, first + tl.cdiv(end - start, LENGTH)


@triton.jit(do_not_specialize=["ends", "stride", "count", "tokens", "length", "first_program"])
def find_offsets(
    offsets: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    first_program: tl.tensor,
) -> None:
    """A program for each group. Its blocks run up to the next group's, so the last may be empty."""
    group = first_program + tl.program_id(0)
    reached = tl.zeros((_AT_ONCE,), tl.int64)
    for base in range(0, group, _AT_ONCE):
        earlier = base + tl.arange(0, _AT_ONCE)
        given = tl.load(ends + earlier.to(tl.int64) * stride, mask=earlier < group, other=0)
        reached = tl.maximum(reached, given.to(tl.int64))
    start = tl.minimum(tl.max(reached), tokens).to(tl.int32)
    own = tl.load(ends + group.to(tl.int64) * stride)
    end = tl.minimum(tl.maximum(own, start), tokens).to(tl.int32)
    tl.store(offsets + group + 1, end)
    if group == 0:
        tl.store(offsets, 0)
    if table is not None:
        blocks = tl.where(group == count - 1, tokens, end) // length + 1 - start // length
        for offset in range(0, blocks, _AT_ONCE):
            block = offset + tl.arange(0, _AT_ONCE)
            slots, first = start // length + group + block, start + block * length
            write_slots(table, slots, group, first, end, block < blocks)
