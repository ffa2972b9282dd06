"""The job that a backend's `reduce` takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

LEAST_ACTUAL_SCALE = 1e-30
# Flexpoint's limit is a type's largest value, but for float16, where it is the one below.
FLEX_LIMITS = {
    torch.float32: torch.finfo(torch.float32).max,
    torch.bfloat16: torch.finfo(torch.bfloat16).max,
    torch.float16: 65472.0,
    torch.float8_e5m2: 57344.0,
    torch.float8_e4m3fn: 448.0,
}


class Callback(NamedTuple):
    """A caller's function of a tile and of `args`."""

    name: str  # the argument that brought it, for errors
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    unspecialised: tuple[int, ...] = ()  # indices into `args`
    shrink: int = 1  # the power of two that it divides the last axis by

    @property
    def is_jitted(self) -> bool:
        """Whether `triton.jit` made `fn`, for its compiler or for its interpreter."""
        return type(self.fn).__module__.startswith("triton.")


class Reduction(NamedTuple):
    """`y` = the sum of `x` over `dim`, with the steps of docs/addmm.md that are asked for.

    Split-K parts are summed by `Reduction(out, parts, 0)`, and experts are combined by
    `Reduction(out, x, 1, mask[:, :, None], weights[:, :, None])`.
    """

    y: Tensor  # rank 2, not empty; float32, 16-bit or FP8, as is x
    x: Tensor  # rank 3
    dim: int  # 0, 1 or 2
    mask: Tensor | None = None  # rank 3, and each size is that of x or 1
    scale: Tensor | None = None  # the same
    x_mxscale: Tensor | None = None  # uint8
    x_scale: Tensor | None = None  # one element, as have the next three
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None  # float32
    checksum_scale: Tensor | None = None  # int32
    saturate_inf: bool = False
    y_mxscale: Tensor | None = None  # uint8
    first: Callback | None = None  # applied to the sum
    second: Callback | None = None  # applied before the store; never with `y_mxscale`
