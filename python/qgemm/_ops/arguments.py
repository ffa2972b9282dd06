"""Checks the tensors that several ops take, and brings them to the forms that problems have."""

import math
from typing import Any

import torch
from torch import Tensor

from qgemm._core import checks, limits
from qgemm._core.epilogue import DENSE_ACTIVATIONS
from qgemm._core.formats import FORMATS, PLAIN, ROW_BLOCK, SQUARE_BLOCK, Format
from qgemm._core.operand import Operand
from qgemm._core.prepacked import EVERY_FORMAT
from qgemm._core.quantized import check_extras, scale_dtypes

# A weight's tensors in a schema. A prepacked one has its records and its channels' scales as the
# second and the last.
WEIGHT = "Tensor {0}, Tensor? {0}_scales, Tensor? {0}_zero_points, Tensor? {0}_global_scale"
EPILOGUE_ACTIVATIONS = (None, *DENSE_ACTIVATIONS)

# The formats of the bare tensors that public entry points take, by dtype and the scales' shapes.
BY_ROW = {FORMATS[name].dtype: FORMATS[name] for name in ("fp8", "fp8_e5m2", "int8")} | PLAIN
BY_ROW_BLOCK = {dtype: BY_ROW[dtype].with_block(ROW_BLOCK) for dtype in checks.FP8}
BY_SQUARE_BLOCK = {dtype: BY_ROW[dtype].with_block(SQUARE_BLOCK) for dtype in checks.FP8}


def float32(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else scales.float()


def vector(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.flatten()


def addend(name: str, bias: Tensor) -> Tensor:
    """`bias`, in a dtype that kernels read."""
    if not bias.is_floating_point():
        raise ValueError(f"{name} has dtype {bias.dtype}. It must be a floating-point dtype.")
    return bias if bias.dtype in checks.FLOATS else bias.float()


def bias_vector(bias: Tensor | None, n: int) -> Tensor | None:
    return None if bias is None else per_column("bias", addend("bias", bias), n)


def column_sums(name: str, sums: Tensor, n: int) -> Tensor:
    checks.dtype(name, sums, checks.INT32)
    return per_column(name, sums, n)


def per_column(name: str, tensor: Tensor, n: int) -> Tensor:
    if tensor.shape not in ((n,), (1, n)):
        raise checks.bad_shape(name, tensor, f"shape ({n},) or (1, {n}): one for each channel")
    return vector(tensor)


def tokens(name: str, x: Tensor) -> tuple[int, int]:
    """The rows and the columns of float activations."""
    checks.dtype(name, x, checks.FLOATS)
    if not x.dim():
        raise checks.bad_shape(name, x, "rank 1 or more: (..., K)")
    return limits.matrix(name, x.shape)


def norm(
    x_name: str, x: Tensor, name: str, weight: Tensor | None, eps: float, residual: Tensor | None
) -> None:
    """Check what an RMSNorm of `x` takes."""
    for key, tensor, shape in ((name, weight, x.shape[-1:]), ("residual", residual, x.shape)):
        if tensor is not None:
            checks.tensor(key, tensor)
            checks.same_device(key, tensor, x_name, x)
            checks.dtype(key, tensor, checks.FLOATS)
            if tensor.shape != shape:
                raise checks.bad_shape(key, tensor, f"shape {tuple(shape)}", **{x_name: x})
    epsilon("eps" if x_name == "x" else "epsilon", eps)


def gate_width(name: str, x: Tensor) -> int:
    if x.shape[-1] % 2:
        raise checks.bad_shape(name, x, "an even last size: the gate, and then up")
    return x.shape[-1] // 2


def epsilon(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value}. It must be finite, and 0 or more.")


def stack_sizes(name: str, stack: Tensor, axes: str) -> tuple[int, int, int]:
    """The three sizes of a stack of matrices."""
    if stack.dim() != 3:
        raise checks.bad_shape(name, stack, f"rank 3: {axes}")
    count, rows, columns = stack.shape
    limits.experts(name, count)
    limits.stack(name, (count, rows, columns))
    return count, rows, columns


def choices(topk_ids: Tensor) -> int:
    """How many choices the router has made."""
    checks.dtype("topk_ids", topk_ids, checks.INDICES)
    if topk_ids.dim() != 2:
        raise checks.bad_shape("topk_ids", topk_ids, "rank 2: (T, topk)")
    limits.entries("topk_ids", topk_ids.shape)
    return topk_ids.numel()


def code_scales(name: str, given: Tensor | None, operand: str, dtype: torch.dtype) -> Tensor | None:
    """`given` in float32. Codes must have scales, and 16-bit values must not."""
    if dtype in checks.HALVES:
        if given is not None:
            raise ValueError(f"{name} is given. It must be None, as {operand} has dtype {dtype}.")
        return None
    if given is None:
        raise ValueError(f"{name} is None. It must be a tensor, as {operand} has dtype {dtype}.")
    checks.dtype(name, given, checks.FLOATS)
    return float32(given)


def row_scales(given: Tensor, m: int) -> Tensor | None:
    """An [M] view of one scale, or of one for each row. None if they are neither."""
    if given.shape == (m, 1):
        return given.squeeze(1)
    if given.shape == (m,):
        return given
    return given.view(1).expand(m) if given.numel() == 1 else None


def channel_scales(given: Tensor, count: int, n: int) -> Tensor | None:
    """An [E, N] view of scales for each expert or each channel. None if they are neither."""
    shape = given.shape
    if shape == (count, n):
        return given
    if shape == (count, n, 1):
        return given.squeeze(2)
    if shape == (count, 1, n):
        return given.squeeze(1)
    if shape in ((count,), (count, 1), (count, 1, 1)):
        return given.view(count, 1).expand(count, n)
    return None


def group_bias(name: str, given: Tensor | None, count: int, n: int) -> Tensor | None:
    if given is None:
        return None
    given = addend(name, given)
    if given.shape != (count, n):
        raise checks.bad_shape(name, given, f"shape ({count}, {n}): a row for each expert")
    return given


def stored_weight(name: str, key: str, shape: tuple[int, ...], *tensors: Any) -> Operand:
    """Values of `shape` in a known format, from the `tensors` that `WEIGHT` lists."""
    format, (codes, scales, zero_points, global_scale) = EVERY_FORMAT[key], tensors
    if format.prepacked:
        return Operand(format, codes, scales, shape[-1], None, None, global_scale)
    own = (*shape[:-1], format.width(shape[-1])), format.dtype, format.scale_shape(shape)
    if scales is None or (codes.shape, codes.dtype, scales.shape) != own:
        _check_stored(name, format, shape, codes, scales)
    if scales.dtype != format.scale_dtype:
        when = f", as {name} holds {format.name.upper()} codes"
        checks.dtype(f"{name}_scales", scales, scale_dtypes(format), when)
        scales = scale_values(format, scales, weight=True)
    if format.zero_points or format.global_scale:
        check_extras(f"{name}.", format, scales, zero_points, global_scale, shape[:-1])
        return Operand.from_grid(format, codes, scales, shape[-1], zero_points, global_scale)
    return Operand.from_grid(format, codes, scales, shape[-1])


def _check_stored(
    name: str, format: Format, shape: tuple[int, ...], codes: Tensor, scales: Tensor | None
) -> None:
    when, scales_name = f", as {name} holds {format.name.upper()} codes", f"{name}_scales"
    checks.dtype(name, codes, (format.dtype,), f" for format {format.name!r}")
    if codes.shape != format.data_shape(shape):
        raise checks.bad_shape(name, codes, f"shape {format.data_shape(shape)}")
    if scales is None:
        raise ValueError(f"{scales_name} is None. It must be a tensor{when}.")
    checks.dtype(scales_name, scales, scale_dtypes(format), when)
    if scales.shape != format.scale_shape(shape):
        each = format.granularity if format.block is None else f"{format.block[1]} values"
        wanted = f"shape {format.scale_shape(shape)}: a scale for each {each}"
        raise checks.bad_shape(scales_name, scales, wanted, **{name: codes})


def scale_values(format: Format, scales: Tensor, weight: bool) -> Tensor:
    """`scales` in a dtype that an `Operand` may have."""
    if scales.dtype == format.scale_dtype or (
        weight and format.groups and format.block_rows == 1 and format.block
    ):
        return scales
    return scales.view(format.scale_dtype) if format.is_mx else scales.float()
