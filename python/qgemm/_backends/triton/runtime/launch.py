"""Launches a kernel on its operands' device.

Each launch costs host time for every parameter of the kernel, and more for every global
`tl.constexpr` that it reaches, which Triton checks for changes. So constants are local if they can
be.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import JITFunction

from qgemm._backends.triton.runtime import traits
from qgemm._core import trace
from qgemm._core.sizes import ALIGNMENT

# `triton.jit` makes another kind of object for the interpreter, in every release.
INTERPRETED = not isinstance(tl.cdiv, JITFunction)
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


def adjacent_columns(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it, with a unit stride along its rows."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def has_aligned_rows(matrix: Tensor, axis: int = 1) -> bool:
    """Whether it is contiguous along `axis`, in separate runs that start as a descriptor needs."""
    strides = matrix.stride()
    pitch = strides[1 - axis]
    starts = matrix.data_ptr() | pitch * matrix.itemsize
    return strides[axis] == 1 and pitch >= matrix.shape[axis] and starts % ALIGNMENT == 0


def descriptor(tensor: Tensor, *tile: int, transposed: bool = False) -> Any:
    order = -1 if transposed else 1
    sizes = (list(each)[::order] for each in (tensor.shape, tensor.stride(), tile))
    return _descriptor_type()(tensor, *sizes)


@functools.cache
def _descriptor_type() -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # Triton has it from 3.4

    return TensorDescriptor


def power_of_two(size: int) -> int:
    """The least one that is no smaller than `size`."""
    return 1 << max(size - 1, 0).bit_length()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel` on the device of its first argument.

    A grid past the device's limit takes several launches. So every kernel has the unspecialised
    parameter `first_program` after those that `args` fill, and adds it to its program's id.
    """
    if trace.active():
        settings = (
            f"{name.lower()}={getattr(value, 'name', value)}"
            for name, value in constants.items()
            if value
        )
        trace.kernel(f"{kernel.__name__}: {', '.join((f'programs={programs}', *settings))}")
    device = args[0].device
    limit = traits.of(device).grid_limit
    with torch.accelerator.device_index(device.index):
        if args[0].is_cuda:
            # Triton encodes descriptors in the thread's context, which any runtime call binds.
            torch.cuda.is_current_stream_capturing()
        for first in range(0, programs, limit):
            grid = (min(limit, programs - first),)
            kernel.run(*args, first, grid=grid, warmup=False, **constants)
