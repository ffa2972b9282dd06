"""The fused sum. `reduce` allocates the results, and `_reduce_out` writes them."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.encodings import MX_BLOCK, MX_SCALES
from qgemm._backends.protocol import ceil_div
from qgemm._backends.reduction import Reduction
from qgemm._ops import checks, limits, outputs
from qgemm._ops.library import op

VALUES = checks.FLOATS + checks.FP8
_MASKS = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    *checks.FLOATS,
)


def new_results(
    x: Tensor,
    dim: int,
    y_dtype: torch.dtype | None,
    y_has_mx: bool,
    y: Tensor | None = None,
    shrink: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """`y`, unless it is given, and its MX scales, if it has any."""
    rows, columns = _result_shape(x, dim, shrink)
    if not torch.compiler.is_compiling():
        limits.axes("x", x.shape)
    if y is None:
        default = torch.float8_e4m3fn if y_has_mx else x.dtype
        y = x.new_empty((rows, columns), dtype=y_dtype or default)
    if not y_has_mx:
        return y, None
    return y, x.new_empty((rows, ceil_div(columns, MX_BLOCK)), dtype=torch.uint8)


def run(given: Reduction) -> None:
    """Check a job whose tensors are on one device, and do it."""
    job = _canonical(given)
    backend = _backends.select("reduce", job.x.device)
    if job.y.numel():
        backend.reduce(job)


@op(
    "_reduce_out(Tensor(a!) y, Tensor x, int dim, Tensor? mask, Tensor? scale, Tensor? x_mxscale, "
    "Tensor? x_scale, Tensor? expected_scale, Tensor(b!)? actual_scale, "
    "Tensor(c!)? checksum_scale, bool saturate_inf, Tensor(d!)? y_mxscale) -> ()"
)
def _reduce_out(*fields: Any) -> None:
    run(Reduction(*fields))


REDUCE_OUT = torch.ops.qgemm._reduce_out.default


def _reduce(
    x: Tensor,
    dim: int,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    x_mxscale: Tensor | None = None,
    x_scale: Tensor | None = None,
    y_dtype: torch.dtype | None = None,
    expected_scale: Tensor | None = None,
    actual_scale: Tensor | None = None,
    checksum_scale: Tensor | None = None,
    y_flex_saturate_inf: bool = False,
    y_has_mx: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    if y_dtype is not None:
        checks.one_of("y_dtype", y_dtype, VALUES)
    y, y_mxscale = new_results(
        x, dim, y_dtype, x_mxscale is not None if y_has_mx is None else y_has_mx
    )
    flex = (x_scale, expected_scale, actual_scale, checksum_scale, y_flex_saturate_inf)
    REDUCE_OUT(y, x, dim, mask, scale, x_mxscale, *flex, y_mxscale)
    return y, y_mxscale


# torch.compile takes no op that both writes to arguments and may return None, so this one is
# registered as its decomposition.
_LIBRARY = torch.library.Library("qgemm", "FRAGMENT")
_LIBRARY.define(
    "reduce(Tensor x, int dim, Tensor? mask=None, Tensor? scale=None, Tensor? x_mxscale=None, "
    "Tensor? x_scale=None, ScalarType? y_dtype=None, Tensor? expected_scale=None, "
    "Tensor(a!)? actual_scale=None, Tensor(b!)? checksum_scale=None, "
    "bool y_flex_saturate_inf=False, bool? y_has_mx=None) -> (Tensor, Tensor?)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl("reduce", _reduce, "CompositeImplicitAutograd")


def _result_shape(x: Tensor, dim: int, shrink: int) -> tuple[int, int]:
    if x.dim() != 3:
        raise checks.bad_shape("x", x, "rank 3")
    checks.one_of("dim", dim, (-3, -2, -1, 0, 1, 2))
    rows, columns = (size for axis, size in enumerate(x.shape) if axis != dim % 3)
    if columns % shrink:
        wanted = f"a multiple of reduction_n={shrink} in the last axis that is not dim={dim}"
        raise checks.bad_shape("x", x, wanted)
    return rows, columns // shrink


def _canonical(given: Reduction) -> Reduction:
    x, y = given.x, given.y
    checks.dtype("x", x, VALUES, ", or hold bytes of the FP8 type that x_flex.dtype names")
    shape = _result_shape(x, given.dim, 1 if given.first is None else given.first.shrink)
    limits.axes("x", x.shape)
    dim = given.dim % 3
    if given.y_mxscale is None:
        checks.dtype("y", y, VALUES, ", or hold bytes of the FP8 type that y_flex.dtype names")
    else:
        checks.dtype("y", y, checks.FP8, " with y_has_mx, which x_mxscale turns on by default")
    if y.shape != shape:
        raise checks.bad_shape("y", y, f"shape {shape}", x=x)
    job = Reduction(
        y,
        x,
        dim,
        _broadcast("mask", given.mask, _MASKS, x),
        _broadcast("scale", given.scale, checks.FLOATS, x),
        _mx_scales(given.x_mxscale, x, dim),
        _scalar("x_flex.scale", given.x_scale, checks.FLOATS),
        _scalar("expected_scale", given.expected_scale, checks.FLOATS),
        _scalar("actual_scale", given.actual_scale, checks.FLOAT32),
        _scalar("checksum_scale", given.checksum_scale, checks.INT32),
        given.saturate_inf,
        given.y_mxscale,
        given.first,
        given.second,
    )
    outputs.check_writable(
        {"y": y, "actual_scale": job.actual_scale, "checksum_scale": job.checksum_scale},
        x=x,
        mask=job.mask,
        scale=job.scale,
        x_mxscale=job.x_mxscale,
        expected_scale=job.expected_scale,
        **{"x_flex.scale": job.x_scale},
    )
    return job


def _scalar(name: str, tensor: Tensor | None, allowed: tuple[torch.dtype, ...]) -> Tensor | None:
    return None if tensor is None else checks.scalar(name, tensor, allowed)


def _broadcast(
    name: str, tensor: Tensor | None, allowed: tuple[torch.dtype, ...], x: Tensor
) -> Tensor | None:
    """`tensor` with rank 3."""
    if tensor is None:
        return None
    checks.dtype(name, tensor, allowed)
    sizes = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    if tensor.dim() > 3 or any(size not in (1, full) for size, full in sizes):
        raise checks.bad_shape(name, tensor, "a shape that broadcasts to that", x=x)
    return tensor if tensor.dim() == 3 else tensor[(None,) * (3 - tensor.dim())]


def _mx_scales(scales: Tensor | None, x: Tensor, dim: int) -> Tensor | None:
    if scales is None:
        return None
    checks.dtype("x_mxscale", scales, MX_SCALES)
    if dim == 2:
        raise ValueError("dim is the last axis, along which x_mxscale lies. It must be 0 or 1.")
    shape = (*x.shape[:2], ceil_div(x.shape[2], MX_BLOCK))
    if scales.shape != shape:
        raise checks.bad_shape("x_mxscale", scales, f"shape {shape}", x=x)
    return scales.view(torch.uint8)
