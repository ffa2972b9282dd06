"""Launches a kernel on its operands' device."""

import contextlib
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction

from qgemm import _trace
from qgemm._backends.triton.runtime import traits

# `triton.jit` makes another kind of object for the interpreter, in every release.
INTERPRETED = not isinstance(tl.cdiv, JITFunction)


def adjacent_columns(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it, with a unit stride along its rows."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def zero_padded(matrix: Tensor, width: int) -> Tensor:
    """A contiguous copy of an 8- or 16-bit `matrix`, with zeros up to `width` columns."""
    bits, columns = (
        matrix.view(torch.int8 if matrix.itemsize == 1 else torch.int16),
        matrix.shape[1],
    )
    copy = bits.new_empty(len(bits), width)
    copy[:, :columns].copy_(bits)
    copy[:, columns:].zero_()
    return copy.view(matrix.dtype)


def power_of_two(size: int) -> int:
    """The least one that is no smaller than `size`."""
    return 1 << max(size - 1, 0).bit_length()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel` on the device of its first argument.

    A grid past the device's limit takes several launches. So every kernel has the unspecialised
    parameter `first_program` after those that `args` fill, and adds it to its program's id.
    """
    if _trace.active():
        settings = (f"{name.lower()}={value}" for name, value in constants.items() if value)
        _trace.kernel(f"{kernel.__name__}: {', '.join((f'programs={programs}', *settings))}")
    device = args[0].device
    on_cpu = device.type == "cpu"
    with contextlib.nullcontext() if on_cpu else torch.accelerator.device_index(device.index):
        if device.type == "cuda":
            # Triton encodes descriptors in the thread's context, which any runtime call binds.
            torch.cuda.is_current_stream_capturing()
        limit = traits.of(device).grid_limit
        for first in range(0, programs, limit):
            kernel[(min(limit, programs - first),)](*args, first_program=first, **constants)
