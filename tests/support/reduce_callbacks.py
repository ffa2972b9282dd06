"""Triton functions for `reduce` to call. ops/test_reduce_callbacks.py has their plain twins."""

import triton
import triton.language as tl


@triton.jit
def gated(tile, offset, LIMIT: tl.constexpr):
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.minimum(gate, LIMIT) * up + offset


@triton.jit
def shifted(tile, shift, target_dtype: tl.constexpr):
    return tile + tl.load(shift) * target_dtype.primitive_bitwidth


@triton.jit
def pooled(tile, RUN: tl.constexpr):
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // RUN, RUN)), 2)


@triton.jit
def doubled(tile):
    return tile * 2
