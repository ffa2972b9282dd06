"""Device functions between codes and values, and how the tensor cores take a pair of formats.

An `Element` of codes or of scales has a module of its name here. Its `decode` takes a tile of what
is stored and returns the values exactly, in any float type. Every GEMM then takes that element.
"""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._core.formats import BLOCK, E4M3, E5M2, INT8, PLAIN, Element, Format

BFLOAT16, FLOAT16, FLOAT32 = (
    PLAIN[dtype].element for dtype in (torch.bfloat16, torch.float16, torch.float32)
)
FP8 = (E4M3, E5M2)
# The types that the tensor cores multiply in. E4M3 stands for both kinds of FP8.
MMA_TYPES = {
    BFLOAT16: tl.bfloat16,
    FLOAT16: tl.float16,
    FLOAT32: tl.float32,
    E4M3: tl.float8e4nv,
    INT8: tl.int8,
}
# For `reduce`, whose tensors come without a format.
ELEMENTS = {element.dtype: element for element in (BFLOAT16, FLOAT16, FLOAT32, *FP8)}


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32)


@functools.cache
def decoder(element: Element) -> Any:
    """The element's `decode`, or None if it has no module."""
    if element.bits > 8:
        return widen
    name = f"{__name__}.{element.name}"
    return importlib.import_module(name).decode if importlib.util.find_spec(name) else None


def loadable(codes: Tensor, fp8: bool) -> Tensor:
    """On a device without `fp8` types, FP8 goes to kernels as bytes, which its decoders take."""
    return codes if fp8 or codes.itemsize > 1 else codes.view(torch.int8)


def folds_scales(format: Format) -> bool:
    """Whether block scales join the decoded values before the MMA, and not its result after.

    That is exact for MX, whose scales are powers of two. Others round to the MMA's type.
    """
    return format.block is not None and (format.block[1] % BLOCK != 0 or format.zero_points)


@functools.cache
def mma_type(a: Format, b: Format, fp8: bool) -> Element:
    """The narrowest type that holds both operands, on a device with or without `fp8`."""
    elements = {a.element, b.element}
    if FLOAT32 in elements:
        return FLOAT32
    if BFLOAT16 in elements or a.is_mx or b.is_mx:
        return BFLOAT16
    if elements == {INT8} and a.block is None and b.block is None:
        return INT8
    as_codes = fp8 and elements.issubset(FP8) and not (folds_scales(a) or folds_scales(b))
    return E4M3 if as_codes else FLOAT16


def needs_decoding(format: Format, mma: Element) -> bool:
    return format.element.bits <= 8 < mma.bits


@functools.cache
def constants(prefix: str, format: Format, mma: Element) -> dict[str, Any]:
    """All that a kernel knows of a format, as `gemm.mainloop` describes it."""
    rows, columns = format.block or (0, 0)
    return {
        f"{prefix}DECODE": decoder(format.element) if needs_decoding(format, mma) else None,
        f"{prefix}DECODE_SCALES": decoder(format.scale_element) if folds_scales(format) else None,
        f"{prefix}PACKING": 2 if format.sparse else format.element.packing,
        f"{prefix}BLOCK_ROWS": rows,
        f"{prefix}BLOCK_K": columns,
    }


@functools.cache
def unreadable(format: Format) -> str | None:
    """Why the GEMM kernels cannot read `format`, if they cannot."""
    for element in (format.element, format.scale_element):
        if decoder(element) is None:
            return f"Triton has no decoder for {element.name}"
    if format.block is not None and folds_scales(format) and format.block[1].bit_count() > 1:
        return f"Triton takes no blocks of {format.block[1]} along K"
    return None
