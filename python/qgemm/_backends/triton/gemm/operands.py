"""How the dense and the sparse product read their codes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import ALIGNMENT
from qgemm._backends.triton.runtime.launch import zero_padded


def aligned(codes: Tensor, width: int, described: bool) -> Tensor:
    """`codes` [lines, K], or a copy padded with zeros to `width`, for loads of 16 bytes along K.

    Loads of single bytes would cost far more than the copy. Only a descriptor can stop within 16.
    """
    k, (stride, unit) = codes.shape[1], codes.stride()
    apart = unit == 1 and k <= stride < 2**40 and (stride | codes.data_ptr()) % ALIGNMENT == 0
    return codes if apart and (k == width or described) else zero_padded(codes, width)


def operand(codes: Tensor, lines: int, step: int, described: bool) -> tuple[Any, int]:
    """What `load_codes` reads, and its stride."""
    if not described:
        return codes, codes.stride(0)
    from triton.tools.tensor_descriptor import TensorDescriptor  # older releases lack it

    return TensorDescriptor.from_tensor(codes, [lines, step]), 0


@triton.jit
def load_codes(
    codes: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[LINES, STEP] codes from line `first` and from `start` of K, with zeros past the edges."""
    if DESCRIBED:
        tile = codes.load([first.to(tl.int32), start])
    else:
        lines, inner = first + tl.arange(0, LINES)[:, None], tl.arange(0, STEP)[None, :]
        inside = lines < size
        if RAGGED:
            inside = inside & (inner < k - start)
        tile = tl.load(codes + lines * stride + inner + start, mask=inside, other=0.0)
    return tile
