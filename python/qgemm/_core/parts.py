"""A layer's weight as named tensors. The names are compressed-tensors', and a state dict's keys."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core import sparsity
from qgemm._core.formats import Format
from qgemm._core.operand import Operand

NAMES = ("weight", "weight_scale", "weight_zero_point", "weight_global_scale", "weight_meta")


def zeros(
    format: Format,
    shape: Sequence[int],
    device: torch.device | str | None,
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """The parts of a weight [..., N, K] of zeros, as they would be for values of `dtype`."""
    codes = torch.zeros(format.data_shape(shape), dtype=format.dtype, device=device)
    scales = codes.new_ones(format.scale_shape(shape), dtype=scale_dtype(format, dtype))
    parts = {"weight": codes, "weight_scale": scales}
    if format.sparse:
        parts["weight_meta"] = sparsity.first_two(codes)
    if format.zero_points:
        parts["weight_zero_point"] = torch.zeros_like(scales, dtype=format.zero_point_dtype)
    if format.global_scale:
        parts["weight_global_scale"] = codes.new_ones(shape[:-1], dtype=torch.float32)
    return parts


def scale_dtype(format: Format, values: torch.dtype | None) -> torch.dtype:
    """Groups have so many scales that those take the dtype of the values."""
    return values if values and format.groups and format.block else format.scale_dtype


def pack(
    format: Format,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> dict[str, Tensor]:
    """The parts that hold `codes`. For a sparse format they are pruned, but not yet compressed.

    `global_scale` multiplies the values. compressed-tensors' files hold its reciprocal.
    """
    meta = None
    if format.sparse:
        spare = -codes.shape[-1] % sparsity.GROUP
        codes, meta = sparsity.compress(functional.pad(codes, (0, spare)) if spare else codes)
    named = zip(NAMES, (codes, scales, zero_points, global_scale, meta), strict=True)
    return {name: part for name, part in named if part is not None}


def operand(format: Format, k: int, parts: Mapping[str, Tensor]) -> Operand:
    extras = parts.get("weight_zero_point"), parts.get("weight_global_scale")
    weight = Operand.from_grid(format, parts["weight"], parts["weight_scale"], k, *extras)
    return weight._replace(meta=parts.get("weight_meta"))
