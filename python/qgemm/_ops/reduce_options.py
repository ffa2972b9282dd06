"""The records that describe `reduce`'s options, as triton_kernels names them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.problems import Callback

Record = TypeVar("Record")


@dataclass(frozen=True)
class InFlexData:
    """The FP8 type of an input's bytes, and a scale for all of it, or for each batch."""

    dtype: torch.dtype | None = None
    scale: Tensor | None = None

    @property
    def is_per_batch(self) -> bool:
        return self.scale is not None and self.scale.numel() > 1


@dataclass(frozen=True)
class OutFlexData:
    """The FP8 type of an output's bytes, and tensors of one element, or one for each batch.

    Attributes:
        expected_scale: What the output is divided by.
        actual_scale: float32. Raised to the scale at which the output would just fit its type.
        checksum_scale: int32. Gains the wrapping sum of the bits of the output's float32 values.
    """

    dtype: torch.dtype | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum_scale: Tensor | None = None

    @property
    def is_per_batch(self) -> bool:
        parts = self.expected_scale, self.actual_scale, self.checksum_scale
        return any(each is not None and each.numel() > 1 for each in parts)


@dataclass(frozen=True)
class FnSpecs:
    """A function of a float32 tile: `@triton.jit` on Triton, and plain on the reference backend.

    Attributes:
        fn_arg_names: The names of its arguments after the tile.
        fn_arg_do_not_specialize: Those of them whose values must not cause a new compile.
        reduction_n: What it divides the tile's last axis by: a factor of 128.
    """

    name: str
    fn: Callable[..., Any] | None
    fn_arg_names: tuple[str, ...]
    fn_arg_do_not_specialize: tuple[str, ...] = ()
    reduction_n: int = 1

    @classmethod
    def default(cls) -> "FnSpecs":
        """No function."""
        return cls("dflt", None, ())


@dataclass(frozen=True)
class PostprocessFn:
    """A function, and the values of its `fn_arg_names`."""

    specs: FnSpecs | None = None
    fn_args: tuple[Any, ...] = ()


def record(name: str, given: Record, kind: type[Record]) -> Record:
    """Any class with the fields of `kind` will do, since triton_kernels has its own."""
    if type(given) is kind or all(hasattr(given, field) for field in kind.__annotations__):
        return given
    raise checks.bad_type(name, given, f"a qgemm.{kind.__name__}")


def callback(name: str, given: PostprocessFn | None, shrinks: tuple[int, ...]) -> Callback | None:
    if given is None:
        return None
    specs = record(name, given, PostprocessFn).specs
    if specs is not None:
        record(f"{name}.specs", specs, FnSpecs)
    if specs is None or specs.fn is None:
        return None
    names = tuple(specs.fn_arg_names)
    checks.one_of(f"{name}.specs.reduction_n", specs.reduction_n, shrinks)
    if len(given.fn_args) != len(names):
        raise ValueError(
            f"{name} has {len(given.fn_args)} fn_args. It must have one for each of {names}."
        )
    if unknown := [key for key in specs.fn_arg_do_not_specialize if key not in names]:
        raise ValueError(
            f"{name}.specs.fn_arg_do_not_specialize has {unknown[0]!r}. It may only have "
            f"names from fn_arg_names, {names}."
        )
    unspecialised = tuple(names.index(key) for key in specs.fn_arg_do_not_specialize)
    return Callback(name, specs.fn, tuple(given.fn_args), unspecialised, specs.reduction_n)
