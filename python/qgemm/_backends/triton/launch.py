"""Launches a kernel on its operands' device, and says what that device can do."""

import contextlib
import functools
from typing import Any

import torch
import triton
from torch import Tensor

from qgemm import _trace

INTERPRETED: bool = triton.knobs.runtime.interpret

_FIRST_FP8_CAPABILITY = (8, 9)


@functools.cache
def has_fp8_dot(device: torch.device) -> bool:
    """Whether the tensor cores take E4M3. Most of AMD's take a variant with another bias."""
    if device.type == "cuda" and torch.version.hip is None:
        return torch.cuda.get_device_capability(device) >= _FIRST_FP8_CAPABILITY
    return INTERPRETED


def adjacent_columns(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it, with a unit stride along its rows."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel` on the device of its first argument."""
    if _trace.active():
        settings = (f"{name.lower()}={value}" for name, value in constants.items() if value)
        _trace.kernel(f"{kernel.__name__}: {', '.join((f'programs={programs}', *settings))}")
    device = args[0].device
    on_cpu = device.type == "cpu"
    with contextlib.nullcontext() if on_cpu else torch.accelerator.device_index(device.index):
        kernel[(programs,)](*args, **constants)
