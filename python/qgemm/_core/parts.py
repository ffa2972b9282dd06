"""A layer's weight as named tensors. The names are compressed-tensors', and a state dict's keys."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core import sparsity
from qgemm._core.formats import Format
from qgemm._core.operand import Operand


def zeros(
    format: Format, shape: Sequence[int], device: torch.device | str | None
) -> dict[str, Tensor]:
    """The parts of a weight [..., N, K] of zeros."""
    codes = torch.zeros(format.data_shape(shape), dtype=format.dtype, device=device)
    scales = torch.ones(format.scale_shape(shape), dtype=format.scale_dtype, device=device)
    parts = {"weight": codes, "weight_scale": scales}
    return parts | {"weight_meta": sparsity.first_two(codes)} if format.sparse else parts


def pack(format: Format, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """The parts that hold `codes`. For a sparse format they are pruned, but not yet compressed."""
    if not format.sparse:
        return {"weight": codes, "weight_scale": scales}
    spare = -codes.shape[-1] % sparsity.GROUP
    kept, meta = sparsity.compress(functional.pad(codes, (0, spare)) if spare else codes)
    return {"weight": kept, "weight_scale": scales, "weight_meta": meta}


def operand(format: Format, k: int, parts: Mapping[str, Tensor]) -> Operand:
    scales = parts["weight_scale"]
    scales = scales.squeeze(-1) if format.block is None else scales
    return Operand(format, parts["weight"], scales, k, meta=parts.get("weight_meta"))
