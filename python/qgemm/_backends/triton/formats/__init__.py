"""Device functions between codes and values, and how the tensor cores take a pair of formats.

An `Element` of codes or of scales has a module of its name here. Its `decode` takes a tile of what
is stored and returns the values exactly, in any float type. Every GEMM then takes that element.
A 4-bit one may also have `plane`, as `nibbles` describes them, which is faster for few tokens.
"""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._core.formats import E4M3, E5M2, INT8, PLAIN, Element, Format

BFLOAT16, FLOAT16, FLOAT32 = (
    PLAIN[dtype].element for dtype in (torch.bfloat16, torch.float16, torch.float32)
)
FP8 = (E4M3, E5M2)
# For `reduce`, whose tensors come without a format.
ELEMENTS = {element.dtype: element for element in (BFLOAT16, FLOAT16, FLOAT32, *FP8)}


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32)


class Decoder:
    """A `decode` as a kernel's constant, which Triton 3.2 does not let a function itself be.

    A kernel calls `DECODE.value.decode`, whether the compiler wrapped the constant or not.
    """

    def __init__(self, name: str, decode: Any, plane: Any = None) -> None:
        self.name, self.decode, self.plane, self.value = name, decode, plane, self

    def __repr__(self) -> str:
        """Triton's cache knows a constant by this, so it changes with the source."""
        keys = (getattr(each, "cache_key", "")[:12] for each in (self.decode, self.plane))
        return "_".join((self.name, *keys))


@functools.cache
def decoder(element: Element) -> Decoder | None:
    """None if the element has no module."""
    if element.bits > 8:
        return Decoder(element.name, widen)
    name = f"{__name__}.{element.name}"
    if importlib.util.find_spec(name) is None:
        return None
    module = importlib.import_module(name)
    return Decoder(element.name, module.decode, getattr(module, "plane", None))


def loadable(codes: Tensor, fp8: bool) -> Tensor:
    """On a device without `fp8` types, FP8 goes to kernels as bytes, which its decoders take."""
    return codes if fp8 or codes.itemsize > 1 else codes.view(torch.int8)


def folds_scales(format: Format) -> bool:
    """Whether block scales join the decoded values before the MMA, and not its result after.

    Only scales of one byte do, whose products with the codes are exact in 16 bits.
    """
    return format.scale_element.bits == 8


@functools.cache
def mma_type(a: Format, b: Format, fp8: bool) -> Element:
    """The narrowest type that holds both operands, on a device with or without `fp8`.

    E4M3 stands for both kinds of FP8.
    """
    elements = {a.element, b.element}
    if FLOAT32 in elements:
        return FLOAT32
    if BFLOAT16 in elements or a.is_mx or b.is_mx:
        return BFLOAT16
    if elements == {INT8} and a.block is None and b.block is None and not b.zero_points:
        return INT8
    as_codes = fp8 and elements.issubset(FP8) and not (folds_scales(a) or folds_scales(b))
    return E4M3 if as_codes else FLOAT16


def needs_decoding(format: Format, mma: Element) -> bool:
    return format.element.bits <= 8 < mma.bits


def constants(prefix: str, format: Format, mma: Element) -> dict[str, Any]:
    """All that a kernel knows of a format, as `gemm.mainloop` describes it.

    Those that are the kernels' defaults are left out, since each costs a launch host time.
    """
    found: dict[str, Any] = {}
    if needs_decoding(format, mma):
        found["DECODE"] = decoder(format.element)
    if folds_scales(format):
        found["DECODE_SCALES"] = decoder(format.scale_element)
    if format.sparse or format.element.packing > 1:
        found["PACKING"] = 2 if format.sparse else format.element.packing
    if format.block is not None:
        found["BLOCK_ROWS"], found["BLOCK_K"] = format.block
    return {prefix + name: value for name, value in found.items()}


@functools.cache
def unreadable(format: Format) -> str | None:
    """Why the GEMM kernels cannot read `format`, if they cannot."""
    for element in (format.element, format.scale_element):
        if decoder(element) is None:
            return f"Triton has no decoder for {element.name}"
    if format.block is not None and (format.block[1].bit_count() > 1 or format.block[1] < 16):
        return f"Triton takes no blocks of {format.block[1]} along K"
    return None
