"""Checks and canonical forms that the products over E experts share."""

import torch
from torch import Tensor

from qgemm._backends.encodings import MX_BLOCK, MX_SCALES
from qgemm._backends.protocol import ceil_div
from qgemm._ops import checks, epilogue, limits

INDICES = (torch.int32, torch.int64)


def sizes(name: str, stack: Tensor, axes: str) -> tuple[int, int, int]:
    """The three sizes of a stack of matrices."""
    if stack.dim() != 3:
        raise checks.bad_shape(name, stack, f"rank 3: {axes}")
    count, rows, columns = stack.shape
    limits.experts(name, count)
    limits.stack(name, (count, rows, columns))
    return count, rows, columns


def choices(topk_ids: Tensor) -> int:
    """How many choices the router has made."""
    checks.dtype("topk_ids", topk_ids, INDICES)
    if topk_ids.dim() != 2:
        raise checks.bad_shape("topk_ids", topk_ids, "rank 2: (T, topk)")
    limits.entries("topk_ids", topk_ids.shape)
    return topk_ids.numel()


def scales(name: str, given: Tensor | None, operand: str, dtype: torch.dtype) -> Tensor | None:
    """`given` in float32. Codes must have scales, and 16-bit values must not."""
    if dtype in checks.HALVES:
        if given is not None:
            raise ValueError(f"{name} is given. It must be None, as {operand} has dtype {dtype}.")
        return None
    if given is None:
        raise ValueError(f"{name} is None. It must be a tensor, as {operand} has dtype {dtype}.")
    checks.dtype(name, given, checks.FLOATS)
    return epilogue.float32(given)


def mx_scales(operand: str, codes: Tensor, given: Tensor | None, k: int) -> Tensor:
    """`given` as bytes: one for each 32 of the `k` values in a row of `codes`."""
    name, shape = f"{operand}_scales", (*codes.shape[:2], ceil_div(k, MX_BLOCK))
    if given is None:
        raise ValueError(f"{name} is None. It must be a tensor, as {operand} holds MXFP4 codes.")
    checks.dtype(name, given, MX_SCALES, f", as {operand} holds MXFP4 codes")
    if given.shape != shape:
        wanted = f"shape {shape}: a scale for each {MX_BLOCK} values"
        raise checks.bad_shape(name, given, wanted, **{operand: codes})
    return given.view(torch.uint8)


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


def bias(name: str, given: Tensor | None, count: int, n: int) -> Tensor | None:
    if given is None:
        return None
    given = epilogue.addend(name, given)
    if given.shape != (count, n):
        raise checks.bad_shape(name, given, f"shape ({count}, {n}): a row for each expert")
    return given
