"""The public fused sum, and the records that describe its options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from qgemm._backends.reduction import Callback, Reduction
from qgemm._ops import checks, outputs
from qgemm._ops.reduce import REDUCE_OUT, VALUES, new_results, run

Record = TypeVar("Record")

_BYTES = (torch.uint8, torch.int8)
_SHRINKS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class InFlexData:
    """The FP8 type of an input's bytes, and one scale that multiplies all of it."""

    dtype: torch.dtype | None = None
    scale: Tensor | None = None


@dataclass(frozen=True)
class OutFlexData:
    """The FP8 type of an output's bytes, and tensors of one element each.

    Attributes:
        expected_scale: What the output is divided by.
        actual_scale: float32. Raised to the scale at which the output would just fit its type.
        checksum_scale: int32. Gains the wrapping sum of the bits of the output's float32 values.
    """

    dtype: torch.dtype | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum_scale: Tensor | None = None


@dataclass(frozen=True)
class FnSpecs:
    """A function of a float32 tile: `@triton.jit` on Triton, and plain on the reference backend.

    Attributes:
        fn_arg_names: The names of its arguments after the tile.
        fn_arg_do_not_specialize: Those of them whose values must not cause a new compile.
        reduction_n: The power of two, up to 32, that it divides the tile's last axis by.
    """

    name: str
    fn: Callable[..., Any] | None
    fn_arg_names: tuple[str, ...]
    fn_arg_do_not_specialize: tuple[str, ...] = ()
    reduction_n: int = 1


@dataclass(frozen=True)
class PostprocessFn:
    """A function, and the values of its `fn_arg_names`."""

    specs: FnSpecs | None = None
    fn_args: tuple[Any, ...] = ()


_NO_IN_FLEX, _NO_OUT_FLEX = InFlexData(), OutFlexData()


def reduce(
    x: Tensor,
    dim: int,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    x_mxscale: Tensor | None = None,
    x_flex: InFlexData | None = None,
    y_dtype: torch.dtype | None = None,
    y_flex: OutFlexData | None = None,
    y_flex_saturate_inf: bool = False,
    y_has_mx: bool | None = None,
    y: Tensor | None = None,
    postprocess_fn1: PostprocessFn | None = None,
    postprocess_fn2: PostprocessFn | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Sum `x * scale` over `dim` in float32. Return the sum, and its MX scales or None.

    Args:
        x: Rank 3: float32, 16-bit or FP8.
        dim: The axis that is summed away. It may be negative.
        mask: Broadcasts to `x`. Elements where it is 0 are dropped, even NaNs.
        scale: Broadcasts to `x`.
        x_mxscale: An E8M0 byte for each 32 of the last axis of `x`, which then cannot be `dim`.
        x_flex: One more scale for all of `x`, and the type of its bytes.
        y_dtype: By default that of `y`, or else E4M3 with `y_has_mx`, or else that of `x`.
        y_flex: A scale to divide the result by, statistics of it, and the type of its bytes.
        y_flex_saturate_inf: Clamp to the range of `y` after dividing by `y_flex.expected_scale`.
        y_has_mx: Quantize the result to MXFP8. By default, only if `x_mxscale` is given.
        y: Where to write the result.
        postprocess_fn1: `fn(tile, *fn_args)`, applied to the sum.
        postprocess_fn2: `fn(tile, *fn_args, target_dtype=...)`, applied last, unless `y_has_mx`.
    """
    checks.tensor("x", x)
    x_flex = _NO_IN_FLEX if x_flex is None else _record("x_flex", x_flex, InFlexData)
    y_flex = _NO_OUT_FLEX if y_flex is None else _record("y_flex", y_flex, OutFlexData)
    if y_has_mx is None:
        y_has_mx = x_mxscale is not None
    first = _callback("postprocess_fn1", postprocess_fn1, _SHRINKS)
    second = None if y_has_mx else _callback("postprocess_fn2", postprocess_fn2, (1,))
    if y_dtype is not None:
        checks.one_of("y_dtype", y_dtype, VALUES if y_flex.dtype is None else VALUES + _BYTES)
        if y is not None:
            checks.dtype("y", y, (y_dtype,), ", as y_dtype is")
    elif y_flex.dtype in checks.FP8 and (y_has_mx or x.dtype.itemsize == 1):
        y_dtype = y_flex.dtype

    x = _typed("x_flex.dtype", x, x_flex.dtype)
    y, y_mxscale = new_results(x, dim, y_dtype, y_has_mx, y, 1 if first is None else first.shrink)
    fields = (
        *(_typed("y_flex.dtype", y, y_flex.dtype), x, dim, mask, scale, x_mxscale, x_flex.scale),
        *(y_flex.expected_scale, y_flex.actual_scale, y_flex.checksum_scale),
        *(y_flex_saturate_inf, y_mxscale),
    )
    if first is None and second is None:
        REDUCE_OUT(*fields)
    elif torch.compiler.is_compiling():
        torch.compiler.disable(_run_with_callbacks)(Reduction(*fields, first, second))
    else:
        _run_with_callbacks(Reduction(*fields, first, second))
    return y, y_mxscale


def _record(name: str, given: Record, kind: type[Record]) -> Record:
    """Any class with the fields of `kind` will do, since triton_kernels has its own."""
    if type(given) is kind or all(hasattr(given, field) for field in kind.__annotations__):
        return given
    raise checks.bad_type(name, given, f"a qgemm.{kind.__name__}")


def _typed(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`tensor`, viewed as `dtype` if it holds bytes."""
    if dtype is None or dtype == tensor.dtype or tensor.dtype not in _BYTES + checks.FP8:
        return tensor
    checks.one_of(name, dtype, checks.FP8)
    return tensor.view(dtype)


def _callback(name: str, given: PostprocessFn | None, shrinks: tuple[int, ...]) -> Callback | None:
    if given is None:
        return None
    specs = _record(name, given, PostprocessFn).specs
    if specs is not None:
        _record(f"{name}.specs", specs, FnSpecs)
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


def _run_with_callbacks(job: Reduction) -> None:
    """No schema can hold a function, so this does for the job what an op's registration would."""
    arguments = {
        f"{callback.name}.fn_args[{index}]": value
        for callback in (job.first, job.second)
        if callback is not None
        for index, value in enumerate(callback.args)
        if isinstance(value, Tensor)
    }
    for name, value in (job._asdict() | arguments).items():
        if value is not None and name not in ("dim", "saturate_inf", "first", "second"):
            checks.tensor(name, value)
            checks.same_device(name, value, "x", job.x)
    if job.x.untyped_storage().device.type == "meta":  # as a fake tensor's is too
        return
    outputs.check_writable({"y": job.y}, **arguments)
    with torch.no_grad():
        run(job)
    written = (job.y, job.actual_scale, job.checksum_scale)
    torch.autograd.graph.increment_version([each for each in written if each is not None])
