"""`reduce`: the fused sum. It allocates the results, and `_reduce_out` writes them."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.formats import MX_BLOCK, MX_SCALES
from qgemm._core.problems import Reduce
from qgemm._core.sizes import ceil_div
from qgemm._ops import outputs
from qgemm._ops.autograd import overwrite
from qgemm._ops.library import decomposed, op
from qgemm._ops.reduce_options import InFlexData, OutFlexData, PostprocessFn, callback, record

_FP8 = (*checks.FP8, torch.float8_e4m3fnuz)
_VALUES = checks.FLOATS + _FP8
_BYTES = (torch.uint8, torch.int8)
_MASKS = (torch.bool, *_BYTES, torch.int16, *checks.INDICES, *checks.FLOATS)
_SHRINKS = (1, 2, 4, 8, 16, 32, 64, 128)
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
        x_flex: One more scale for `x`, and the type of its bytes.
        y_dtype: By default that of `y`, or else E4M3 with `y_has_mx`, or else that of `x`.
        y_flex: A scale to divide the result by, statistics of it, and the type of its bytes.
            Like that of `x_flex`, each may have an element for each equal run of the result's rows.
        y_flex_saturate_inf: Clamp to the range of `y` after dividing by `y_flex.expected_scale`.
        y_has_mx: Quantize the result to MXFP8. By default, only if `x_mxscale` is given.
        y: Where to write the result.
        postprocess_fn1: `fn(tile, *fn_args)`, applied to the sum.
        postprocess_fn2: `fn(tile, *fn_args, target_dtype=...)`, applied last, unless `y_has_mx`.
    """
    checks.tensor("x", x)
    x_flex = _NO_IN_FLEX if x_flex is None else record("x_flex", x_flex, InFlexData)
    y_flex = _NO_OUT_FLEX if y_flex is None else record("y_flex", y_flex, OutFlexData)
    if y_has_mx is None:
        y_has_mx = x_mxscale is not None
    first = callback("postprocess_fn1", postprocess_fn1, _SHRINKS)
    second = None if y_has_mx else callback("postprocess_fn2", postprocess_fn2, (1,))
    if y_dtype is not None:
        checks.one_of("y_dtype", y_dtype, _VALUES if y_flex.dtype is None else _VALUES + _BYTES)
        if y is not None:
            checks.dtype("y", y, (y_dtype,), ", as y_dtype is")
    elif y_flex.dtype in _FP8 and (y_has_mx or x.dtype.itemsize == 1):
        y_dtype = y_flex.dtype

    x = _typed("x_flex.dtype", x, x_flex.dtype)
    y, y_mxscale = _new_results(x, dim, y_dtype, y_has_mx, y, 1 if first is None else first.shrink)
    fields = (
        *(_typed("y_flex.dtype", y, y_flex.dtype), x, dim, mask, scale, x_mxscale, x_flex.scale),
        *(y_flex.expected_scale, y_flex.actual_scale, y_flex.checksum_scale),
        *(y_flex_saturate_inf, y_mxscale),
    )
    if first is None and second is None:
        _REDUCE_OUT(*fields)
    elif torch.compiler.is_compiling():
        torch.compiler.disable(_run_with_callbacks)(Reduce(*fields, None, first, second))
    else:
        _run_with_callbacks(Reduce(*fields, None, first, second))
    return y, y_mxscale


def sum_rows(x: Tensor, picks: Tensor) -> Tensor:
    """`x[picks].sum(1)` in one pass. `picks` is int64 [T, count], and each names a row of `x`."""
    y = x.new_empty(picks.shape[0], x.shape[1])
    _REDUCE_OUT(y, x[None], 1, *(None,) * 7, False, None, picks)
    return y


def _typed(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`tensor`, viewed as `dtype` if it holds bytes."""
    if dtype is None or dtype == tensor.dtype or tensor.dtype not in _BYTES + _FP8:
        return tensor
    checks.one_of(name, dtype, _FP8)
    return tensor.view(dtype)


def _run_with_callbacks(problem: Reduce) -> None:
    """No schema can hold a function, so this does what an op's registration would."""
    arguments = {
        f"{each.name}.fn_args[{index}]": value
        for each in (problem.first, problem.second)
        if each is not None
        for index, value in enumerate(each.args)
        if isinstance(value, Tensor)
    }
    for name, value in (problem._asdict() | arguments).items():
        if value is not None and name not in ("dim", "saturate_inf", "first", "second"):
            checks.tensor(name, value)
            checks.same_device(name, value, "x", problem.x)
    if problem.x.untyped_storage().device.type == "meta":  # as a fake tensor's is too
        return
    outputs.check_writable({"y": problem.y}, **arguments)
    writes = ("y", "actual_scale", "checksum_scale")
    overwrite("reduce", lambda: _run(problem), problem._asdict() | arguments, writes)
    written = (getattr(problem, name) for name in writes)
    torch.autograd.graph.increment_version([each for each in written if each is not None])


def _new_results(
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


def _run(given: Reduce) -> None:
    """Check a problem whose tensors are on one device, and do it."""
    problem = _canonical(given)
    dispatcher = _backends.select("reduce", problem.x.device)
    if problem.y.numel():
        dispatcher.run(problem)


@op(
    "_reduce_out(Tensor(a!) y, Tensor x, int dim, Tensor? mask, Tensor? scale, Tensor? x_mxscale, "
    "Tensor? x_scale, Tensor? expected_scale, Tensor(b!)? actual_scale, "
    "Tensor(c!)? checksum_scale, bool saturate_inf, Tensor(d!)? y_mxscale, "
    "Tensor? picks=None) -> ()"
)
def _reduce_out(*fields: Any) -> None:
    _run(Reduce(*fields))


_REDUCE_OUT = torch.ops.qgemm._reduce_out.default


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
        checks.one_of("y_dtype", y_dtype, _VALUES)
    y, y_mxscale = _new_results(
        x, dim, y_dtype, x_mxscale is not None if y_has_mx is None else y_has_mx
    )
    flex = (x_scale, expected_scale, actual_scale, checksum_scale, y_flex_saturate_inf)
    _REDUCE_OUT(y, x, dim, mask, scale, x_mxscale, *flex, y_mxscale)
    return y, y_mxscale


# torch.compile takes no op that both writes to arguments and may return None, so this one is
# registered as its decomposition.
decomposed(
    "reduce(Tensor x, int dim, Tensor? mask=None, Tensor? scale=None, Tensor? x_mxscale=None, "
    "Tensor? x_scale=None, ScalarType? y_dtype=None, Tensor? expected_scale=None, "
    "Tensor(a!)? actual_scale=None, Tensor(b!)? checksum_scale=None, "
    "bool y_flex_saturate_inf=False, bool? y_has_mx=None) -> (Tensor, Tensor?)",
    _reduce,
)


def _result_shape(x: Tensor, dim: int, shrink: int) -> tuple[int, int]:
    if x.dim() != 3:
        raise checks.bad_shape("x", x, "rank 3")
    checks.one_of("dim", dim, (-3, -2, -1, 0, 1, 2))
    rows, columns = (size for axis, size in enumerate(x.shape) if axis != dim % 3)
    if columns % shrink:
        wanted = f"a multiple of reduction_n={shrink} in the last axis that is not dim={dim}"
        raise checks.bad_shape("x", x, wanted)
    return rows, columns // shrink


def _canonical(given: Reduce) -> Reduce:
    x, y = given.x, given.y
    if given.picks is not None:
        x = x.expand(len(given.picks), -1, -1)
    checks.dtype("x", x, _VALUES, ", or hold bytes of the FP8 type that x_flex.dtype names")
    shape = _result_shape(x, given.dim, 1 if given.first is None else given.first.shrink)
    limits.axes("x", given.x.shape)
    dim = given.dim % 3
    if given.y_mxscale is None:
        checks.dtype("y", y, _VALUES, ", or hold bytes of the FP8 type that y_flex.dtype names")
    else:
        checks.dtype("y", y, _FP8, " with y_has_mx, which x_mxscale turns on by default")
    if y.shape != shape:
        raise checks.bad_shape("y", y, f"shape {shape}", x=x)
    x_scale, expected_scale, actual_scale, checksum_scale = _flex_tensors(given, shape[0])
    problem = Reduce(
        y,
        x,
        dim,
        _broadcast("mask", given.mask, _MASKS, x),
        _broadcast("scale", given.scale, checks.FLOATS, x),
        _mx_scales(given.x_mxscale, x, dim),
        x_scale,
        expected_scale,
        actual_scale,
        checksum_scale,
        given.saturate_inf,
        given.y_mxscale,
        None if given.picks is None else given.picks.contiguous(),
        given.first,
        given.second,
    )
    outputs.check_writable(
        {"y": y, "actual_scale": problem.actual_scale, "checksum_scale": problem.checksum_scale},
        x=x,
        mask=problem.mask,
        scale=problem.scale,
        x_mxscale=problem.x_mxscale,
        expected_scale=problem.expected_scale,
        **{"x_flex.scale": problem.x_scale},
    )
    return problem


def _flex_tensors(given: Reduce, rows: int) -> list[Tensor | None]:
    """Flexpoint's four, as vectors. Those of more than one element agree on the batches."""
    vectors, batches = [], None
    for name, tensor, allowed in (
        ("x_flex.scale", given.x_scale, checks.FLOATS),
        ("expected_scale", given.expected_scale, checks.FLOATS),
        ("actual_scale", given.actual_scale, checks.FLOAT32),
        ("checksum_scale", given.checksum_scale, checks.INT32),
    ):
        if tensor is not None:
            checks.dtype(name, tensor, allowed)
            if (count := tensor.numel()) != 1:
                if batches not in (None, count):
                    raise checks.bad_shape(name, tensor, f"one element, or {batches} as the others")
                if count != len(tensor) or (rows % count if count else rows):
                    wanted = f"one element, or shape (B,), where B divides the result's {rows} rows"
                    raise checks.bad_shape(name, tensor, wanted)
                batches = count
            tensor = tensor if tensor.dim() == 1 else tensor.view(count)
        vectors.append(tensor)
    return vectors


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
